"""Checkpoint formats, and loading them into live modules."""
