"""Ray: the connection, and the driver and workers that carry out a list of items."""
