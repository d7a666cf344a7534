"""Reads a user's table, and turns its rows into examples. RL, SFT and the page all read through here."""
