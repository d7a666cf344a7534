"""Tokens to tokens: vLLM, or the embedded engine."""
