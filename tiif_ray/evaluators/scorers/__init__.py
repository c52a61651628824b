"""Scorers: they return one number for an image and its prompt."""
