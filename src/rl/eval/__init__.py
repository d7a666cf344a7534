"""Measures models without training them, for `rl eval` and `rl.evaluate`."""
