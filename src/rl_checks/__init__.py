"""`rl doctor --full` runs these checks of parity, learning, speed and memory on this machine, with random models.

The tests share their models and their plain reference. Only the checks in `runs.py` need verifiers or vLLM.
"""
