"""Writes the adapter as a PEFT folder. A folder appears whole, or not at all."""

import copy
import hashlib
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor
from transformers import AutoConfig

from rl_core import checkpoints, files
from rl_core.config import Config
from rl_core.messages import Finish, Saved, StepDone, Weights
from rl_core.service import Launch
from rl_core.transport import Channel
from trainer.policy import Policy
from trainer.ranks import own_rows
from trainer.tokens import Tokens


class Publisher:
    """Every rank must call each method, since the shards are gathered. Rank 0 writes."""

    def __init__(self, policy: Policy, config: Config, launch: Launch) -> None:
        self._adapter = policy.adapter()
        self._folder, self._snapshots = launch.folder, config.adapters
        self._salt = os.urandom(16)  # a server may outlive a trainer, or serve two runs with one seed
        self._config = copy.deepcopy(policy.lora_config)
        self._config.inference_mode = True
        self._config.base_model_name_or_path = (
            launch.model_dir if Path(config.model).expanduser().is_dir() else config.model
        )
        # Of a multimodal checkpoint such as Qwen3.5, transformers loads the text model without its prefix.
        # vLLM keeps the prefix, and would silently ignore an adapter that lacks it.
        stored = AutoConfig.from_pretrained(launch.model_dir, trust_remote_code=config.trust_remote_code)
        self._served_prefix = (
            "model.language_model." if stored.model_type != policy.model.config.model_type else "model."
        )
        self._steps = Channel(launch.address("steps")) if dist.get_rank() == 0 else None
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._writer.submit(lambda: None)

    def publish(self, version: int, label: str = "policy") -> Weights:
        return self._write_version(self._gather(), version, label)

    def publish_step(self, tokens: Tokens, metrics: Mapping[str, float]) -> None:
        """Returns once the weights are copied. A thread writes them and tells the orchestrator."""
        began, tensors = time.monotonic(), self._gather()

        def write(steps: Channel) -> None:
            weights = self._write_version(tensors, tokens.step, "policy")
            tokens.save(self._folder.tokens)
            if self._snapshots and tokens.step % self._snapshots.interval == 0:
                self._snapshot(tensors, tokens.step, self._snapshots.keep_last)
            steps.send(StepDone(weights, tokens.metrics() | dict(metrics) | {"time/publish": time.monotonic() - began}))

        self._in_background(write)

    def complete_checkpoint(self, step: int) -> None:
        """Adds the weights to what the ranks have written, and hands the checkpoint to the orchestrator."""
        tensors = self._gather()  # which also waits for every rank

        def write(steps: Channel) -> None:
            self._write(self._folder.checkpoint(step), _serialise(tensors, "model."))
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

    @torch.no_grad()
    def _gather(self) -> dict[str, Tensor]:
        """A copy on the CPU, made in one exchange and one transfer. Each rank fills in its own rows."""
        shards = self._adapter.values()
        sizes, pieces = [shard.numel() for shard in shards], []
        for shard in shards:
            own = shard.to_local().flatten()  # type: ignore[attr-defined]
            start = own_rows(len(shard)).start * shard.shape[1]
            pieces.append(torch.nn.functional.pad(own, (start, shard.numel() - start - len(own))))
        dist.all_reduce(flat := torch.cat(pieces))
        parts = zip(self._adapter.items(), flat.cpu().split(sizes), strict=True)
        return {name: part.view(shard.shape) for (name, shard), part in parts if dist.get_rank() == 0}

    def _write_version(self, tensors: dict[str, Tensor], version: int, label: str) -> Weights:
        data = _serialise(tensors, self._served_prefix)
        name = f"{label}-{version}-{hashlib.sha256(self._salt + data).hexdigest()[:12]}"
        if dist.get_rank() == 0:
            self._write(self._folder.weights / name, data).rename(self._folder.weights / name)
        return Weights(name, version)

    def _snapshot(self, tensors: dict[str, Tensor], step: int, keep_last: int) -> None:
        self._write(folder := self._folder.adapters / f"step_{step}", _serialise(tensors, "model."))
        files.reveal(folder)
        checkpoints.prune(self._folder.adapters, keep_last)

    def _write(self, folder: Path, data: bytes) -> Path:
        """Returns the hidden folder that is to take that name."""
        self._config.save_pretrained(str(made := files.partial(folder)))
        (made / checkpoints.ADAPTER_WEIGHTS).write_bytes(data)
        return made


def _serialise(tensors: dict[str, Tensor], prefix: str) -> bytes:
    old, new = "base_model.model.model.", "base_model.model." + prefix
    return save({name.replace(old, new, 1): tensor for name, tensor in tensors.items()}, {"format": "pt"})
