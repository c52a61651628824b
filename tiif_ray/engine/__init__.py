"""The driver and its actors: the only code that imports Ray."""
