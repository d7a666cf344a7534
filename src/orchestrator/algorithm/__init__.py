"""This package holds what happens between scored groups and the trainer's batch, which is assigning advantages."""
