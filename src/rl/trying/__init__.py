"""Lets people try a trained model: `rl serve`, `rl chat`, and the page's replies side by side."""
