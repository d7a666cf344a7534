"""This package evaluates a model on a fixed sample of examples, during training or for `rl eval`."""
