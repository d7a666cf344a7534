"""This package holds a batch as tensors, applies the losses to them, and records them in `tokens/`."""
