"""The run folder: its layout, its checkpoints, and what it records."""
