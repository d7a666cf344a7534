"""The embedded engine is a small continuous-batching server over transformers, which answers vLLM's routes.

A request comes in through `server.py` and joins the loop in `engine.py`. A runner computes its logits, in `tree/` or
in `padded/`, and `sampler.py` draws its next token.
"""
