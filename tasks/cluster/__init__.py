"""Ray: the connection, and the dispatcher and workers that carry out a list of items."""
