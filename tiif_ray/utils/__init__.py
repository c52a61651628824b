"""Hashing, paths, images and other helpers that depend on no other package."""
