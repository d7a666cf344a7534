"""This package runs a classic verifiers environment: one that has a `load_environment()` and a rubric."""
