"""Trains several settings on the same seeds, and says which differences are more than noise.

An arm is one choice of settings. It has a run for each seed, and the first arm is the baseline.
"""
