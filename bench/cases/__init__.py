"""The tasks that `run.py` times, a module for each family."""
