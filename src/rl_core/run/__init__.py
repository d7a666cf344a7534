"""This package owns the run folder: its layout, its checkpoints, and what it records."""
