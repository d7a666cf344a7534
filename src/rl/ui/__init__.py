"""Serves the web page of `rl ui` on this machine. The page shows runs, and starts new ones."""
