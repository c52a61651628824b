"""Score images and live models in the calling process, without Ray."""
