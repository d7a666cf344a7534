"""The checks of `rl doctor --full`: parity, learning, speed and memory on this machine's device, with random models.

The tests share its models and its plain reference. Only the whole runs need verifiers or vLLM.
"""
