"""This package searches for a better system prompt with the `gepa` library (Agrawal et al. 2025). No weight changes."""
