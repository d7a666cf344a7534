"""This package answers people instead of environments, for `rl serve`, `rl chat` and the page."""
