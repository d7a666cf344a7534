"""Starts runs in the background, and reports on them. The command line, the Python API and the page all use this."""
