"""The plan decides from the shapes of the model and the machine where each service runs, and with how much memory.

Start at `place` in `placement.py`. It takes the splits of the GPUs from `layouts.py`, and has `fit.py` share out the
memory for each. `sizing.py` chooses sizes within that memory, by the estimates of `memory.py`.
"""
