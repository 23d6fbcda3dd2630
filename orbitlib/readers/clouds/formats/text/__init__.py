"""Delimited text: CSV, TSV, TXT, XYZ and PTS."""
