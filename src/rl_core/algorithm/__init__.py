"""This package holds the part of the algorithm seam that the orchestrator, the trainer and the lab all use."""
