"""These checks of the machine run under `rl doctor`, and at the start of every run."""
