"""Hands weights to the orchestrator: versions, snapshots and checkpoints. A folder appears whole, or not at all."""

import hashlib
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch.distributed as dist

from rl_core import files
from rl_core.config import Config
from rl_core.launch import Launch
from rl_core.messages import Finish, Saved, StepDone, Weights
from rl_core.network.transport import Channel
from rl_core.run import checkpoints
from trainer.distributed import gather
from trainer.model.policy import Policy
from trainer.token_batch import TokenBatch
from trainer.weights.writers import AdapterWriter, ModelWriter


class Publisher:
    """Every rank must call each method, since the shards are gathered. Rank 0 finishes the work in a thread."""

    def __init__(self, policy: Policy, config: Config, launch: Launch) -> None:
        base = launch.model_dir
        self._weights = ModelWriter(policy, base) if policy.whole else AdapterWriter(policy, config, base)
        self._folder, self._snapshots, self._is_served = launch.folder, config.adapters, not config.is_sft
        self._salt = gather(os.urandom(16))[0]  # a server may outlive a trainer, or serve two runs with one seed
        self._steps = Channel(launch.address("steps"), launch.attempt) if dist.get_rank() == 0 else None
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._writer.submit(lambda: None)

    def publish(self, version: int, label: str = "policy") -> Weights:
        weights, write = self._stage_version(version, label)
        if self._steps:
            write()
        return weights

    def publish_step(self, tokens: TokenBatch, metrics: Mapping[str, float | None]) -> None:
        """Returns once the weights may change again."""
        began, step = time.monotonic(), tokens.step
        weights, write_version = self._stage_version(step, "policy") if self._is_served else (Weights("", step), None)
        snapshot = self._folder.adapters / f"step_{step}"
        due = self._snapshots and step % self._snapshots.interval == 0
        write_snapshot = self._weights.stage(snapshot, served=False) if due else None

        def write(steps: Channel) -> None:
            if write_version:
                write_version()
                tokens.save(self._folder.tokens)
            if write_snapshot and self._snapshots:
                write_snapshot()
                files.commit(snapshot)
                checkpoints.prune(self._folder.adapters, self._snapshots.keep_last)
            steps.send(StepDone(weights, tokens.metrics() | dict(metrics) | {"time/publish": time.monotonic() - began}))

        self._in_background(write)

    def complete_checkpoint(self, step: int) -> None:
        """Adds the weights to what the ranks have written, and hands the checkpoint to the orchestrator."""
        write_weights = self._weights.stage(self._folder.checkpoint(step), served=False)  # it waits for every rank

        def write(steps: Channel) -> None:
            write_weights()
            steps.send(Saved(step))

        self._in_background(write)

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._writing.done():
            self._writing.result()

    def finish(self) -> None:
        self._writing.result()
        if self._steps:
            self._steps.send(Finish())
            self._steps.close()

    def _in_background(self, write: Callable[[Channel], None]) -> None:
        if self._steps:
            self._writing.result()
            self._writing = self._writer.submit(write, self._steps)

    def _stage_version(self, version: int, label: str) -> tuple[Weights, Callable[[], None]]:
        name = f"{label}-{version}-{hashlib.sha256(self._salt + str(version).encode()).hexdigest()[:12]}"
        write = self._weights.stage(folder := self._folder.weights / name, served=True)

        def finish() -> None:
            write()
            files.partial(folder).rename(folder)

        return Weights(name, version), finish
