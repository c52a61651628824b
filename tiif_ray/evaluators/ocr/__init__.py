"""OCR engines: they read the text in an image."""
