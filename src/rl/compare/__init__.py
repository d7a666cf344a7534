"""`rl compare`: trains several settings on the same seeds, and says which differences are more than noise."""
