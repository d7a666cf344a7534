"""This folder spreads a run over several machines. The orchestrator's machine leads, and the others follow it."""
