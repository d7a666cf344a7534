"""This package runs a verifiers v1 taskset, which is the only kind of environment that verifiers 0.4 has."""
