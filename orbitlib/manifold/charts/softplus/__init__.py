"""Charts in any dimension, whose heights are sums of softplus units."""
