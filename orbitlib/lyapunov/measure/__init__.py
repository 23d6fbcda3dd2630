"""From batches of inputs to their rows, on any back end."""
