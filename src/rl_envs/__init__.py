"""Bundled environments: plain verifiers modules."""
