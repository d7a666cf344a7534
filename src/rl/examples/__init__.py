"""The files that `rl setup` and `rl env init` copy into a workspace."""
