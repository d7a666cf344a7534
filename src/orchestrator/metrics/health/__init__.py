"""This package watches a run, and says when it has solved its task or has gone wrong. A healthy run gets no warning.

A step may hold 2 groups or 200, so every window is counted in groups, and a change must stand out from their noise.
`monitor.py` decides what is said. `collapse.py` and `symptoms.py` look for trouble in an environment's `EnvHistory`.
"""
