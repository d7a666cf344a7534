"""This package is the orchestrator's side of the environments: it starts their workers, and settles their rewards."""
