"""This package turns chat messages into sampled tokens, on inference replicas that hold the right weights."""
