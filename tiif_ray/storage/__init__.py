"""The run directory, and other tools' layouts."""
