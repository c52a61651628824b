"""Backends for hosted image APIs."""
