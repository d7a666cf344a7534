"""Lays rollouts out as token sequences and prefix trees, and packs them into micro-batches."""
