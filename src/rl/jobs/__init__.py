"""Runs in the background. The command line, the Python API and the page all go through here."""
