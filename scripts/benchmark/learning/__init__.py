"""`scripts/bench learning` measures how much held-out reward each sampled token and each second buys."""
