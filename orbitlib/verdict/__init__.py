"""Statistical tests of stored runs, and the verdict on a night, as data."""
