"""`orbit export`: a fit's points and surface, in the formats of other programs."""
