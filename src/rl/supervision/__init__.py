"""Watches the running services, and restarts those that die or stall."""
