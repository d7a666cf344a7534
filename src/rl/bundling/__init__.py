"""Carries what a script or a notebook defines into a run, as source and JSON. Nothing is pickled."""
