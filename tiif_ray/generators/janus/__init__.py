"""The Janus-Pro backend."""
