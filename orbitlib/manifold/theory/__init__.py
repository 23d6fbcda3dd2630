"""The orbit paper's results: Lie brackets, tangents, steering, and bounds on the risk."""
