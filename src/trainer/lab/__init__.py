"""Tries a loss with no model, for `rl loss check` and `rl loss replay`."""
