"""Prints the result of `rl loss check`. The checks themselves are in `trainer.losses.check`."""

import textwrap
from pathlib import Path

import msgspec

from rl_core.config.training import Loss
from rl_core.errors import InputError
from rl_core.plugins import PluginSource
from trainer.lab.loss_names import parse_loss
from trainer.lab.requests import CheckRequest
from trainer.losses.builtin import grpo
from trainer.losses.check import RUNS, check
from trainer.losses.objective import Objective


def report_check(request: CheckRequest) -> bool:
    """Prints whether the loss keeps each rule, and tells whether it keeps them all."""
    name, args = parse_loss(request.loss)
    source = PluginSource.find("loss", name)
    function = source.load(source.read())
    fault_by_rule = check(function, args)
    passed = not any(fault_by_rule.values())
    objective = Objective(function, Loss(args=args), 1)

    if request.as_json:
        checks = [{"rule": rule, "passed": not fault, "fault": fault or None} for rule, fault in fault_by_rule.items()]
        print(msgspec.json.encode({"loss": request.loss, "passed": passed, "checks": checks}).decode())
    else:
        print(f"{request.loss}: {objective.describe()}")
        for rule, fault in fault_by_rule.items():
            if fault:
                print(f"FAILED  {rule}\n{textwrap.indent(fault, ' ' * 10)}")
            else:
                print(f"ok      {rule}")

    loss_runs = not fault_by_rule[RUNS]
    if request.plot and loss_runs:
        _plot_beside_grpo(request.loss, objective, Path(request.plot))
    return passed


def _plot_beside_grpo(name: str, objective: Objective, file: Path) -> None:
    from trainer.lab.plot import plot  # late: matplotlib is slow to import

    try:
        plot({name: objective, "grpo": Objective(grpo, Loss(), 1)}, file)
    except (OSError, ValueError) as error:
        raise InputError(f"--plot {file}: {error}") from None
