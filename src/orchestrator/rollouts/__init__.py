"""This package draws the training examples, and collects a scored group of rollouts for each."""
