"""Statistical tests of stored runs, and their verdicts, as data without any wording."""
