"""Image sets: listing, labels, archives and decoding."""
