"""Holds a module for each command, or for a few that belong together. `rl.cli.main.COMMANDS` lists them."""
