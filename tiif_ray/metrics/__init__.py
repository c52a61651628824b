"""Scores, intervals and comparisons, as pure functions of the records."""
