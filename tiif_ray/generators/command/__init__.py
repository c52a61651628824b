"""The subprocess backend."""
