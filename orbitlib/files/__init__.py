"""Files on any storage: their places, patterns, scratch folders and columns."""
