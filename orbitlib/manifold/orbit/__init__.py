"""One orbit: its model, its fit, and the integrators of its flows."""
