"""Fitting one orbit. `phases.py` runs initialise, refine, polish and verify in turn."""
