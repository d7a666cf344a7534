"""This package decides each step's learning rate: the one that the config states, or one that sets itself."""
