"""Writes a step's tensors to the run's `tokens/` folder, and reads them back for `rl loss replay`."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rl_core.errors import InputError
from rl_torch.saving import save_tensors
from trainer.tokens.batch import TokenBatch
from trainer.tokens.environment import EnvironmentTokens

FORMAT = "1"
STEPS_KEPT = 20
PER_ROLLOUT = ("rewards", "truncated", "group_ids")
# A file has tensors with these prefixes only if the step had such.
VALUES = "values/"
ENVIRONMENT = "environment/"


def save_step(tokens: TokenBatch, folder: Path) -> None:
    """Writes this step's file, and deletes the one that is now too old."""
    tensors = tokens.per_token | tokens.per_rollout | {"lengths": tokens.lengths}
    tensors |= {VALUES + name: values for name, values in tokens.values.items()}
    if tokens.environment.lengths.any():
        tensors |= {ENVIRONMENT + name: values for name, values in vars(tokens.environment).items()}
    if tokens.algorithms.any():
        tensors["algorithms"] = tokens.algorithms
    metadata = {"format": FORMAT, "step": str(tokens.step), "states": json.dumps(tokens.states)}
    save_tensors(tensors, folder / f"step_{tokens.step}.safetensors", metadata)
    (folder / f"step_{tokens.step - STEPS_KEPT}.safetensors").unlink(missing_ok=True)


def load_step(folder: Path, step: int | None) -> TokenBatch:
    """Reads what `save_step` has written. Without a step, it reads the last."""
    steps = sorted(int(path.stem.removeprefix("step_")) for path in folder.glob("step_*[0-9].safetensors"))
    if not steps:
        raise InputError(f"{folder} holds no step.")
    if step is None:
        step = steps[-1]
    if step not in steps:
        raise InputError(f"{folder} holds steps {steps[0]} to {steps[-1]}: a run keeps its last {STEPS_KEPT}.")

    tensors, metadata = _read(folder / f"step_{step}.safetensors")
    lengths = tensors.pop("lengths")
    algorithms = tensors.pop("algorithms", torch.zeros_like(lengths))
    per_rollout = {name: tensors.pop(name) for name in PER_ROLLOUT}
    values = _pop_prefixed(tensors, VALUES)
    environment = _pop_prefixed(tensors, ENVIRONMENT)
    return TokenBatch(
        step=step,
        per_token=tensors,
        per_rollout=per_rollout,
        lengths=lengths,
        algorithms=algorithms,
        values=values,
        environment=EnvironmentTokens(**environment) if environment else EnvironmentTokens.empty(len(lengths)),
        by_teacher=torch.zeros(len(lengths), dtype=torch.bool),  # only the run's metrics need it
        states=json.loads(metadata.get("states", "{}")),
        has_old_logprobs=True,
    )


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path} is not in format {FORMAT}. If a later Tercet wrote it, upgrade.")
    return tensors, metadata


def _pop_prefixed(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
