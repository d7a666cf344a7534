"""Prints the result of `rl loss check`. The checks are in `trainer.losses.check` and `check_advantage.py`."""

import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from rl_core.config.training import Loss
from rl_core.errors import InputError
from rl_core.plugins import BUILT_IN, PluginSource
from trainer.lab.check_advantage import check_advantage
from trainer.lab.loss_names import parse_loss
from trainer.lab.requests import CheckRequest
from trainer.losses.builtin import grpo
from trainer.losses.check import RUNS, check
from trainer.losses.made_up import example
from trainer.losses.objective import Objective


def report_check(request: CheckRequest) -> bool:
    """Prints whether the loss or the advantage keeps each rule, and tells whether it keeps them all."""
    name, args = parse_loss(request.loss)
    is_built_in_advantage = name in BUILT_IN["advantage"] and name not in BUILT_IN["loss"]
    source = PluginSource.find("advantage" if is_built_in_advantage else "loss", name)
    function = source.load(source.read())

    if _is_advantage(function, args):
        if request.plot:
            raise InputError(f"--plot draws a loss, and {name} is an advantage.")
        return _print_faults(request, "an advantage", check_advantage(name, function, args))

    fault_by_rule = check(function, args)
    objective = Objective(function, Loss(args=args), 1)
    passed = _print_faults(request, objective.describe(), fault_by_rule)
    if request.plot and not fault_by_rule[RUNS]:
        _plot_beside_grpo(request.loss, objective, Path(request.plot))
    return passed


def _is_advantage(function: Callable[..., Any], args: dict[str, Any]) -> bool:
    """An advantage has no `@loss`. It calls its input the groups, or else tries to iterate over it."""
    if hasattr(function, "declared"):
        return False
    if next(iter(inspect.signature(function).parameters), "") == "groups":
        return True
    try:
        function(example(), **args)
    except Exception as error:
        return isinstance(error, TypeError) and "'LossBatch'" in str(error)
    return False


def _print_faults(request: CheckRequest, description: str, fault_by_rule: dict[str, str]) -> bool:
    passed = not any(fault_by_rule.values())
    if request.as_json:
        checks = [{"rule": rule, "passed": not fault, "fault": fault or None} for rule, fault in fault_by_rule.items()]
        print(msgspec.json.encode({"loss": request.loss, "passed": passed, "checks": checks}).decode())
        return passed
    print(f"{request.loss}: {description}")
    for rule, fault in fault_by_rule.items():
        if fault:
            print(f"FAILED  {rule}\n{textwrap.indent(fault, ' ' * 10)}")
        else:
            print(f"ok      {rule}")
    return passed


def _plot_beside_grpo(name: str, objective: Objective, file: Path) -> None:
    from trainer.lab.plot import plot  # late: matplotlib is slow to import

    try:
        plot({name: objective, "grpo": Objective(grpo, Loss(), 1)}, file)
    except (OSError, ValueError) as error:
        raise InputError(f"--plot {file}: {error}") from None
