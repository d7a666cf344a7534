"""The embedded engine: a small continuous-batching server over transformers, which answers vLLM's routes."""
