"""Defines what `rl loss` asks of this package. The command line imports this module, so it must not import torch."""

import msgspec

TRAINED = "trained"  # in place of a name, it means the loss or the advantage that trained the replayed step


class CheckRequest(msgspec.Struct, tag=True):
    """The arguments of `rl loss check`."""

    loss: str
    plot: str | None
    as_json: bool


class ReplayRequest(msgspec.Struct, tag=True):
    """The arguments of `rl loss replay`."""

    run: str
    step: int | None
    losses: tuple[str, ...]
    advantages: tuple[str, ...]
    as_json: bool


LabRequest = CheckRequest | ReplayRequest
