"""gepa blocks, so it runs in a thread. This adapter does its rollouts and reflections on the orchestrator's loop."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from gepa.core.adapter import EvaluationBatch

from orchestrator.chat.messages import content_text
from orchestrator.evals.runner import GenerateTurn
from orchestrator.prompt_search.examples import SearchExample
from orchestrator.worker.protocol import Json, TurnRequest
from rl_core.errors import RunError
from rl_core.events import Reporter
from rl_core.messages import Group

COMPONENT = "system_prompt"
MAX_UNUSABLE_REPLIES = 4
UNUSABLE = "the reflection model's reply was empty or cut off. Raise gepa.reflection_max_tokens."
MAX_SHOWN_CHARACTERS = 4000  # of a rollout's prompt, and of its completion

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


@dataclass
class GepaAdapter:
    loop: asyncio.AbstractEventLoop
    generate_turn: GenerateTurn
    reflect_turn: GenerateTurn
    first_prompt: str
    reporter: Reporter
    best_prompt_file: Path
    rollouts: int = 0
    reflections: int = 0
    failure: BaseException | None = None  # gepa would log it, and spend its budget on further attempts
    propose_new_texts: None = None  # gepa then asks the reflection model itself
    _unusable_replies: int = 0  # of the reflection model, in a row
    _own_prompts: dict[str, str | None] = field(default_factory=dict)

    def evaluate(self, batch: list[SearchExample], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        groups = self._on_loop(self._roll_out(batch, candidate[COMPONENT]))
        scores = [group.rollouts[0].reward for group in groups]
        return EvaluationBatch([None] * len(groups), scores, groups if capture_traces else None)

    def make_reflective_dataset(self, candidate: Any, eval_batch: Any, components_to_update: list[str]) -> Json:
        return {COMPONENT: [_as_record(group) for group in eval_batch.trajectories]}

    def reflect(self, prompt: str | list[Json]) -> str:
        if self.failure:  # gepa tries once more before it asks whether to stop
            raise self.failure
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        rewrite = self._on_loop(self._reflect(messages))
        if not rewrite:
            raise ValueError(UNUSABLE)  # gepa goes on without this reflection
        return rewrite

    def should_stop(self, gepa_state: Any) -> bool:
        """gepa asks this before each round, so the best prompt so far is saved here. An error then loses nothing."""
        scores = gepa_state.program_full_scores_val_set
        self.save(gepa_state.program_candidates[scores.index(max(scores))][COMPONENT])
        return self.failure is not None

    def save(self, prompt: str) -> None:
        if prompt == self.first_prompt:
            self.best_prompt_file.unlink(missing_ok=True)
        else:
            self.best_prompt_file.write_text(prompt + "\n", encoding="utf-8")

    def log(self, message: str) -> None:
        logger.info(message)

    def use(self, prompt: str, examples: list[SearchExample]) -> None:
        """The first prompt stands for whatever each example has of its own, which need not be one text."""
        for environment in {example.environment for example in examples}:
            own = self._own_prompts.setdefault(environment.label, environment.system_prompt)
            environment.system_prompt = own if prompt == self.first_prompt else prompt

    def _on_loop(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()
        except BaseException as error:
            self.failure = self.failure or error
            raise

    async def _roll_out(self, examples: list[SearchExample], prompt: str) -> list[Group]:
        self.use(prompt, examples)
        groups = await asyncio.gather(*map(self._score, examples))
        self.rollouts += len(groups)
        self.reporter.status(f"searching: {self.rollouts} rollouts and {self.reflections} reflections so far")
        return groups

    async def _score(self, example: SearchExample) -> Group:
        environment, row = example
        outcome = await environment.run_group("train", row, 1, partial(self.generate_turn, f"search/{row}"))
        (group,) = environment.scale.score([outcome])
        if not group.rollouts:  # as a score of 0, an outage would count against a prompt
            raise RunError(f'env "{environment.label}": {outcome.failures[0].error}')
        if error := group.rollouts[0].error:
            self.reporter.warn(f"a rollout of the search failed, and counts with its worst score: {error}", "search")
        return group

    async def _reflect(self, messages: list[Json]) -> str:
        self.reflections += 1
        reply = await self.reflect_turn(f"reflection/{self.reflections}", TurnRequest(0, 0, 0, messages), [])
        if reply.error:
            raise RunError(f"the reflection model gave no answer: {reply.error}")
        _, _, rewrite = reply.message["content"].rpartition("</think>")
        if rewrite.strip() and "<think>" not in rewrite and reply.finish_reason != "length":
            self._unusable_replies = 0
            return rewrite
        self._unusable_replies += 1
        if self._unusable_replies >= MAX_UNUSABLE_REPLIES:
            raise RunError(UNUSABLE)
        self.reporter.warn(UNUSABLE)
        return ""


def _as_record(group: Group) -> Json:
    (rollout,) = group.rollouts
    low, high = group.reward_range
    feedback = [f"The reward is {rollout.reward:g}, on a scale from {low:g} to {high:g}."]
    if len(rollout.reward_parts) > 1:
        feedback.append(f"Its parts are {rollout.reward_parts}.")
    if group.answer:
        feedback.append(f"The expected answer is: {group.answer}")
    if rollout.truncated:
        feedback.append("The reply was cut off at the token limit.")
    return {
        "Inputs": _as_text([message for message in rollout.prompt if message["role"] != "system"]),
        "Generated Outputs": _as_text(rollout.completion),
        "Feedback": "\n".join(filter(None, [*feedback, rollout.feedback, rollout.error])),
    }


def _as_text(messages: list[Json]) -> str:
    lines = []
    for message in messages:
        lines.append(f"{message['role']}: {content_text(message.get('content'))}")
        lines += [f"tool call: {call['function']}" for call in message.get("tool_calls") or []]
    return "\n".join(lines)[-MAX_SHOWN_CHARACTERS:]
