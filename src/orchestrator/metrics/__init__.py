"""Measures and records a run's course, and tells the user when it is not learning."""
