"""Fitted surfaces as heights over a map, and what changed between two of them."""
