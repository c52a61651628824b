"""Executors run the workers that the engine schedules."""
