"""Judges: they answer yes/no questions about an image."""
