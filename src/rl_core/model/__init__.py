"""This package holds what the services agree on about a model: its family, its tensors and how it is run."""
