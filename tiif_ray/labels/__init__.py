"""Label CSV files: answers that users give to the questions about their images."""
