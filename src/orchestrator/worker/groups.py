"""Runs and scores one group. Unlike verifiers' `run_group`, it scores no failed rollout, and one spoils no other."""

import asyncio
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.worker.client import Ask, TokenClient, plain
from orchestrator.worker.protocol import Failed, Scored
from orchestrator.worker.rewards import BROKEN_METRICS, FAILURE, watch_reward_functions


async def run_group(
    environment: Any, example: dict[str, Any], asks: Sequence[Ask], model: str, warn: Callable[[str], None]
) -> list[Scored | Failed]:
    watch_reward_functions()
    played = await asyncio.gather(*(_play(environment, example, TokenClient(ask), model) for ask in asks))
    try:
        try:
            if healthy := [state for state, failure in played if not failure]:
                await environment.rubric.score_group(healthy)
        finally:
            for state, _ in played:
                if state is not None:
                    await environment.rubric.cleanup(state)
        return [failure or _outcome(state, warn) for state, failure in played]
    except Exception as error:
        return [failure or _failed("scoring", error) for _, failure in played]


async def _play(environment: Any, example: Any, client: TokenClient, model: str) -> tuple[Any, Failed | None]:
    try:
        state = await environment.rollout(example, client, model, {})
    except Exception as error:
        return None, _failed("the environment", error)
    # Running out of room after some turns is a truncated rollout, not a failed one.
    if client.refusal and not (client.refusal.too_long and state["trajectory"]):
        return state, Failed(client.refusal.error)
    if problem := state.get("error"):
        return state, _failed("the environment", problem) if isinstance(problem, Exception) else Failed(str(problem))
    if state.get("timed_out"):
        return state, Failed("the environment's own time limit ended the rollout")
    if not state["trajectory"]:
        return state, Failed("the rollout ended before the model's first turn")
    return state, None


def _outcome(state: Any, warn: Callable[[str], None]) -> Scored | Failed:
    if FAILURE in state:
        name, error = state[FAILURE]
        return _failed(f'the reward function "{name}"', error)
    if state["reward"] is None or not math.isfinite(state["reward"]):
        return Failed(f"the rubric gave the reward {state['reward']}")
    broken = state.get(BROKEN_METRICS, {})
    for name, error in broken.items():
        warn(f'the metric "{name}" raised {type(error).__name__}. It has no weight, so the reward stands.')
    return Scored(
        reward=float(state["reward"]),
        reward_parts={name: float(value) for name, value in (state["metrics"] or {}).items() if name not in broken},
        truncated=bool(state.get("is_truncated")),
        prompt=plain(state["prompt"]),
        completion=plain(state["completion"]),
        calls=[int(step["response"].id) for step in state["trajectory"]],
    )


def _failed(culprit: str, error: BaseException) -> Failed:
    text = f"{culprit} raised {type(error).__name__}: {error}".splitlines()[0][:500]
    return Failed(text, "".join(traceback.format_exception(error)))
