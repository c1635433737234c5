"""Finds the state in the user's objects, and puts it back. `tracker.py` is its interface."""
