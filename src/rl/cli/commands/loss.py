"""`rl loss` tries a loss with no model. That needs torch, so `trainer.lab` does the work, in place of this process."""

import json
import os
import sys
from typing import NoReturn

import click
import msgspec

from rl.cli.options import NAME_OR_PATH, json_option
from trainer.lab.requests import TRAINED, CheckRequest, LabRequest, ReplayRequest


@click.group()
def loss_group() -> None:
    """Tries losses, with no model and no GPU.

    A loss is named as built in, as file.py:function or as module:function.
    Its args follow after commas, as in grpo,clip_high=0.28.
    """


@loss_group.command("check")
@click.argument("loss", metavar="NAME", type=NAME_OR_PATH)
@click.option("--plot", type=NAME_OR_PATH, metavar="FILE", help="Draw gradient against ratio, beside GRPO's.")
@json_option
def check_command(loss: str, plot: str | None, as_json: bool) -> None:
    """Tests a loss, an advantage or a whole algorithm for common faults. The exit status is 1 if it has one.

    NAME is built in, file.py:function or module:function. Args follow after commas, as in grpo,clip_high=0.28.
    """
    _hand_over(CheckRequest(loss, plot, as_json))


@loss_group.command("replay")
@click.argument("run", type=NAME_OR_PATH)
@click.option("--step", type=int, metavar="N", help="Default: the last.")
@click.option(
    "--loss",
    "losses",
    multiple=True,
    type=NAME_OR_PATH,
    metavar="NAME",
    help=f'A loss, named as for `rl loss check`. It may be given twice. Default: "{TRAINED}", the step\'s own.',
)
@click.option(
    "--advantage",
    "advantages",
    multiple=True,
    type=NAME_OR_PATH,
    metavar="NAME",
    help=f'An advantage, named in the same way. It may be given twice. Default: "{TRAINED}", as recorded.',
)
@json_option
def replay_command(
    run: str, step: int | None, losses: tuple[str, ...], advantages: tuple[str, ...], as_json: bool
) -> None:
    """Applies one or two losses or advantages to a step that the run folder RUN recorded."""
    _hand_over(ReplayRequest(run, step, losses or (TRAINED,), advantages or (TRAINED,), as_json))


def _hand_over(request: LabRequest) -> NoReturn:
    encoded = json.dumps(msgspec.to_builtins(request))  # unlike msgspec, json can write a path that is not UTF-8
    os.execv(sys.executable, [sys.executable, "-P", "-m", "rl_core.start", "trainer.lab", encoded])
