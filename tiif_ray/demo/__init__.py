"""A small real sweep: three checkpoints of a tiny model, and a suite for it."""
