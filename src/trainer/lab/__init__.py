"""The tools that try a loss with no model: `rl loss check` and `rl loss replay`."""
