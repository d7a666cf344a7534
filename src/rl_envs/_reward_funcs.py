"""Runs reward functions that were written for TRL: `f(prompts, completions, **columns) -> list[float | None]`.

verifiers calls such a function once for each group, where TRL calls it once for a batch.
"""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import verifiers as vf
from datasets import Dataset

from rl_envs._data.examples import ROW

RewardFunc = Callable[..., Any]

PROVIDED = ("prompts", "completions", "completion_ids", "log_extra", "log_metric")
NOT_PASSED_ON = ("prompt", "completion", "completion_ids")


class RewardFuncsEnv(vf.SingleTurnEnv):
    """Trains on a dataset in TRL's layout. A "prompt" is a list of messages, or a text that gets no chat template."""

    def __init__(
        self,
        reward_funcs: Sequence[RewardFunc],
        dataset: Iterable[Mapping[str, Any]],
        eval_dataset: Iterable[Mapping[str, Any]] | None = None,
        reward_weights: Sequence[float] | None = None,
    ) -> None:
        names = distinct_names([name_of(function) for function in reward_funcs])
        rubric = vf.Rubric(
            funcs=[for_rubric(function, name) for function, name in zip(reward_funcs, names, strict=True)],
            weights=list(reward_weights or [1.0] * len(reward_funcs)),
        )
        super().__init__(
            dataset=_examples(dataset, reward_funcs),
            eval_dataset=_examples(eval_dataset, reward_funcs) if eval_dataset else None,
            rubric=rubric,
        )


def _examples(rows: Iterable[Mapping[str, Any]], functions: Sequence[RewardFunc]) -> Any:
    examples: list[dict[str, Any]] = []
    for number, row in enumerate(rows):
        if not row.get("prompt"):
            raise ValueError(f'row {number} has no "prompt". Its columns are: {", ".join(row)}.')
        if not examples:
            for function in functions:
                check_parameters(function, row)
        answer = next((row[name] for name in ("answer", "solution", "ground_truth") if row.get(name) is not None), "")
        examples.append({"prompt": row["prompt"], "answer": str(answer), ROW: json.dumps(dict(row))})
    return Dataset.from_list(examples)


def check_parameters(function: RewardFunc, columns: Iterable[str]) -> None:
    """Raises ValueError if the function needs an argument that no call would give it."""
    given = [*PROVIDED, *(name for name in columns if name not in NOT_PASSED_ON)]
    for parameter in inspect.signature(function).parameters.values():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic and parameter.name not in given:
            raise ValueError(
                f'the reward function "{name_of(function)}" needs "{parameter.name}". It can have: {", ".join(given)}'
            )


def name_of(function: RewardFunc) -> str:
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__name__", type(function).__name__).strip("<_>")


def distinct_names(names: list[str]) -> list[str]:
    """Numbers the later functions of one name, since each needs a metric of its own."""
    numbered = []
    for index, name in enumerate(names):
        earlier = names[:index].count(name)
        numbered.append(f"{name}_{earlier + 1}" if earlier else name)
    return numbered


def for_rubric(function: RewardFunc, name: str) -> RewardFunc:
    """Returns the function as a verifiers rubric calls one that scores a whole group."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    async def awaited(result: Any) -> list[Any]:
        return _nan_as_none(await result)

    def score_group(states: list[Any]) -> Any:
        result = function(**{key: value for key, value in _arguments(states).items() if takes_all or key in parameters})
        return awaited(result) if inspect.isawaitable(result) else _nan_as_none(result)

    score_group.__name__ = name
    return score_group


def _arguments(states: list[Any]) -> dict[str, Any]:
    rows = [json.loads(state["input"][ROW]) for state in states]
    texts = [_reply_text(state) for state in states]
    is_conversational = not isinstance(rows[0]["prompt"], str)
    columns = {name: [row[name] for row in rows] for name in rows[0] if name not in NOT_PASSED_ON}
    return columns | {
        "prompts": [row["prompt"] for row in rows],
        "completions": [[{"role": "assistant", "content": text}] for text in texts] if is_conversational else texts,
        "completion_ids": [_sampled_ids(state) for state in states],
        "log_extra": _log_nothing,
        "log_metric": _log_nothing,
    }


def _reply_text(state: Any) -> str:
    """Returns the last reply with its thinking block, which TRL does not take out."""
    reply = [message for message in state["completion"] if message["role"] == "assistant"][-1]
    content = reply["content"] or ""
    reasoning = reply.get("reasoning_content")
    if reasoning is None or "</think>" in content:
        return content
    ends_while_thinking = not content and state.get("is_truncated")
    return f"<think>\n{reasoning}" + ("" if ends_while_thinking else f"\n</think>\n\n{content}")


def _sampled_ids(state: Any) -> list[int]:
    """A model behind an endpoint gives none."""
    return [token for step in state["trajectory"] if step["tokens"] for token in step["tokens"]["completion_ids"]]


def _nan_as_none(rewards: Any) -> list[Any]:
    """For TRL, both mean that the function does not apply to a rollout."""
    return [None if reward is None or math.isnan(reward) else reward for reward in rewards]


def _log_nothing(*_: Any, **__: Any) -> None:
    pass
