"""The diffusers backend."""
