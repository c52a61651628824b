"""The dry run and `doctor`: what a job would do, and whether it can run."""
