"""Judges, OCR engines and scorers."""
