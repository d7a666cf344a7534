"""Decides from the shapes of the model and the machine where each service runs, and with how much memory."""
