"""This package holds what the three services agree on: the config, messages, the network and the run folder."""
