"""Writes the trained weights: as versions for inference, as checkpoints, and as exports."""
