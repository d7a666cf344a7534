"""An algorithm is a loss, together with what its `@loss` decorator declares. docs/guides/algorithms.md explains each.

The orchestrator calls `annotate` and `advantage`. The trainer calls the loss, `on_environment` and the step's hooks.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from rl_core.errors import InputError, suggest
from rl_core.plugins import bind

Average = Literal["token", "rollout", "example", "constant"]
Need = Literal["ref_logprobs", "entropy", "policy_logprobs", "teacher", "teacher_logprobs", "teacher_rollouts"]
TEACHER_NEEDS: frozenset[Need] = frozenset({"teacher", "teacher_logprobs", "teacher_rollouts"})
Hook = Callable[..., Any]

# What Tercet passes to each function, before the config's args.
INPUTS = {
    "loss": ("batch",),
    "advantage": ("groups",),
    "annotate": ("group", "models"),
    "on_environment": ("batch",),
    "before_step": ("batch", "state"),
    "after_step": ("batch", "state"),
}


@dataclass(frozen=True)
class LossDeclaration:
    """A declaration holds the arguments of a loss's `@loss` decorator."""

    average: Average = "token"
    advantage: str | Hook = "grpo"
    needs: frozenset[Need] = frozenset()
    zero_on_flat: bool = False
    needs_reward: bool = True
    annotate: Hook | None = None
    on_environment: Hook | None = None
    before_step: Hook | None = None
    after_step: Hook | None = None

    @property
    def advantage_name(self) -> str:
        return self.advantage if isinstance(self.advantage, str) else self.advantage.__name__

    @property
    def needs_teacher(self) -> bool:
        return bool(self.needs & TEACHER_NEEDS)

    @property
    def concerns_orchestrator(self) -> bool:
        """Tells whether the orchestrator must know more than the name of the advantage."""
        has_hook = callable(self.advantage) or self.annotate or self.on_environment
        return bool(has_hook) or self.needs_teacher or not self.needs_reward


def declared_by(function: Hook) -> LossDeclaration:
    """Returns what a loss declares with `@loss`, or the defaults if it has no decorator."""
    if isinstance(function, partial):
        function = function.func
    return getattr(function, "declared", LossDeclaration())


def bind_algorithm(function: Hook, args: dict[str, Any]) -> dict[str, Hook]:
    """Returns the loss and each hook that it declares, by their names in INPUTS. Each gets the args that it names."""
    declared = vars(declared_by(function))
    functions = {"loss": function} | {role: declared[role] for role in INPUTS if callable(declared.get(role))}

    bound = {}
    known: set[str] = set()
    for role, each in functions.items():
        own_names = _argument_names(each, len(INPUTS[role]), args)
        bound[role] = bind("loss", each, {name: args[name] for name in own_names & args.keys()}, INPUTS[role])
        known |= own_names
    for name in args.keys() - known:
        function_name = getattr(function, "__name__", "the loss")
        raise InputError(f'loss.args: {function_name} has no argument "{name}". {suggest(name, known)}')
    return bound


def _argument_names(function: Hook, inputs: int, args: dict[str, Any]) -> set[str]:
    """Returns the names that a function takes after its inputs. With `**keywords`, it takes all of the args."""
    parameters = list(inspect.signature(function).parameters.values())[inputs:]
    names = {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
    return names | args.keys() if len(names) < len(parameters) else names
