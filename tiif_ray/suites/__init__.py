"""Suites: prompts and the questions that check their images."""
