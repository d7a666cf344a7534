"""Writes a run's weights as a folder that can be passed on, with a model card."""
