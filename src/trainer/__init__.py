"""The trainer turns batches of rollouts into new weights. Start reading at `loop.py`, and then `gradient.py`."""
