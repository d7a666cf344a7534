"""Holds what `rl trainer` and `rl inference` run, on a machine other than the orchestrator's."""

import os
from functools import partial

from rl.cluster.follower import Follower
from rl.cluster.inference_machine import InferenceReconciler
from rl.cluster.network import Address
from rl.cluster.trainer_machine import TrainerReconciler
from rl_core.config import Config


def run_trainer_machine(config: Config, address: Address, number: int, waits: bool) -> None:
    """With `waits`, the machine outlives a run that ends unfinished, and joins it again when it is resumed."""
    follower = Follower(config, f"trainer-{number}", "trainer", waits)
    follower.run(partial(TrainerReconciler, address=address, number=number))


def run_inference_machine(config: Config, address: Address, waits: bool) -> None:
    """With `waits`, the machine outlives a run that ends unfinished, and joins it again when it is resumed."""
    follower = Follower(config, f"inference-{address.host}-{os.getpid()}", "inference", waits)
    follower.run(partial(InferenceReconciler, address=address))
