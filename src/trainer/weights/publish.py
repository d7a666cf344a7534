"""Hands weights to the orchestrator: versions, snapshots and checkpoints. A folder appears complete, or not at all."""

import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch.distributed as dist

from rl_core import files
from rl_core.algorithm.state import State
from rl_core.config import Config
from rl_core.launch import Launch
from rl_core.messages import Finish, Metrics, Saved, StepDone, Weights
from rl_core.network.transport import Channel
from rl_core.run import checkpoints
from trainer.distributed import gather
from trainer.model.policy import Policy
from trainer.optimizers.updater import Updater
from trainer.tokens.batch import TokenBatch
from trainer.tokens.record import save_step
from trainer.weights import checkpoint
from trainer.weights.writers import Write, writer_for


class Publisher:
    """Writes the weights, and then tells the orchestrator.

    Every rank must call each method, since the shards are gathered. Rank 0 finishes the work in a thread,
    so that the next step need not wait for the disk.
    """

    def __init__(self, policy: Policy, config: Config, launch: Launch, has_inference: bool) -> None:
        self._writer = writer_for(policy, config, launch.model_dir, launch.setup)
        self._folder = launch.folder
        self._snapshots = config.adapters
        self._has_inference = has_inference
        self._salt = gather(os.urandom(16))[0]  # a server may outlive a trainer, or serve two runs with one seed
        self._channel = Channel(launch.address("steps"), launch.attempt) if dist.get_rank() == 0 else None
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] = self._thread.submit(lambda: None)

    def publish(self, version: int, label: str = "policy") -> Weights:
        """Writes a version for inference, and returns once it is there."""
        weights, write = self._stage_version(version, label)
        if dist.get_rank() == 0:
            write()
        return weights

    def publish_step(self, tokens: TokenBatch, metrics: Metrics) -> None:
        """Writes what a step leaves behind, and sends StepDone. It returns as soon as the weights may change again."""
        began = time.monotonic()
        step = tokens.step
        weights = Weights("", step)
        writes: list[Write] = []
        if self._has_inference:
            weights, write_version = self._stage_version(step, "policy")
            writes.append(write_version)
            writes.append(lambda: save_step(tokens, self._folder.tokens))
        if self._snapshots and step % self._snapshots.interval == 0:
            writes.append(self._stage_snapshot(step, self._snapshots.keep_last))

        def write_and_report(channel: Channel) -> None:
            for write in writes:
                write()
            all_metrics = tokens.metrics() | metrics | {"time/publish": time.monotonic() - began}
            channel.send(StepDone(weights, all_metrics))

        self._in_background(write_and_report)

    def save_checkpoint(self, step: int, updater: Updater, peak_rate: float, loss_states: dict[str, State]) -> None:
        """Writes the trainer's part of a checkpoint, and sends Saved. The orchestrator adds its own, and commits."""
        folder = self._folder.checkpoint(step)
        checkpoint.write(folder, updater, peak_rate, loss_states)
        write_weights = self._writer.stage(folder, served=False)  # it also waits until every rank has written

        def write_and_report(channel: Channel) -> None:
            write_weights()
            channel.send(Saved(step))

        self._in_background(write_and_report)

    def raise_if_failed(self) -> None:
        """Raises the error of a write that has failed in the thread."""
        if self._pending.done():
            self._pending.result()

    def finish(self) -> None:
        self._pending.result()
        if self._channel:
            self._channel.send(Finish())
            self._channel.close()

    def _in_background(self, work: Callable[[Channel], None]) -> None:
        """Only rank 0 does the work, after the work before it."""
        if self._channel:
            self._pending.result()
            self._pending = self._thread.submit(work, self._channel)

    def _stage_version(self, version: int, label: str) -> tuple[Weights, Write]:
        suffix = hashlib.sha256(self._salt + str(version).encode()).hexdigest()[:12]
        weights = Weights(f"{label}-{version}-{suffix}", version)
        folder = self._folder.weights / weights.name
        write_weights = self._writer.stage(folder, served=True)

        def write() -> None:
            write_weights()
            files.partial(folder).rename(folder)

        return weights, write

    def _stage_snapshot(self, step: int, keep_last: int) -> Write:
        folder = self._folder.adapters / f"step_{step}"
        write_weights = self._writer.stage(folder, served=False)

        def write() -> None:
            write_weights()
            files.commit(folder)
            checkpoints.prune(self._folder.adapters, keep_last)

        return write
