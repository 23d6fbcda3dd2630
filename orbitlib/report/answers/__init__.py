"""The findings in words: the answers at the top of the page."""
