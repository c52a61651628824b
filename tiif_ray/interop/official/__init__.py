"""File formats of the official TIIF-Bench scripts."""
