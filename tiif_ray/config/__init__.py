"""The job file: its schema, its YAML reader and command-line overrides."""
