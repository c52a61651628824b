"""Generator backends, which turn prompts into images."""
