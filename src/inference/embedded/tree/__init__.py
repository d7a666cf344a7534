"""Runs all requests as one prefix tree over a shared KV cache. Most models take this path."""
