"""This folder watches the running services, and restarts those that die or stall. Start at `supervisor.py`."""
