"""This package measures and records a run's progress, and tells the user when it is not learning."""
