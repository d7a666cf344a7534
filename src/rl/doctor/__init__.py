"""`rl doctor`, and the same checks of the machine at the start of every run."""
