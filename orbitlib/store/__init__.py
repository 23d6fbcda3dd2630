"""Runs as plain Parquet in Hive layout: writing them safely, and reading them back."""
