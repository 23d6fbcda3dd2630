"""What a fitted orbit is made of, and the archive that it is saved in."""
