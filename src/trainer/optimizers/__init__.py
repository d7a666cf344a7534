"""This package turns a gradient into an update, with any torch optimizer and on any number of ranks."""
