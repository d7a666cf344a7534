"""What `rl trainer` and `rl inference` run, on a machine other than the orchestrator's."""

import os
from functools import partial

from rl.cluster.duties import Serving, Training
from rl.cluster.follower import Follower
from rl.cluster.network import Address
from rl_core.config import Config


def run_trainer_machine(config: Config, address: Address, number: int, waits: bool) -> None:
    """With `waits`, the machine outlives a run that ends unfinished, and joins it again when it is resumed."""
    Follower(config, f"trainer-{number}", "trainer", waits).run(partial(Training, address=address, number=number))


def run_inference_machine(config: Config, address: Address, waits: bool) -> None:
    """With `waits`, the machine outlives a run that ends unfinished, and joins it again when it is resumed."""
    name = f"inference-{address.host}-{os.getpid()}"
    Follower(config, name, "inference", waits).run(partial(Serving, address=address))
