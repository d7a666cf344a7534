"""Keep a growing list of names in alphabetical order. Each turn adds some, and is scored on the whole list."""

import random
from difflib import SequenceMatcher
from statistics import fmean
from typing import Annotated, Any

import verifiers as vf
from pydantic import Field

from rl_envs._common import between, checked, generated, replies, tag_parser, words_of
from rl_envs._words import NAMES

SYSTEM_PROMPT = (
    "Keep a list of names in alphabetical order. Each time, write all of it like this: <list>Ann, Bob</list>"
)
POWER = 4  # a list that is nearly right earns little
Turns = Annotated[int, Field(ge=1, le=20)]


class AlphabetSort(vf.MultiTurnEnv):
    @vf.stop
    async def no_names_left(self, state: Any) -> bool:
        return len(state["trajectory"]) >= len(state["info"]["names"])

    async def env_response(self, messages: Any, state: Any, **_: Any) -> Any:
        return [vf.UserMessage(content=f"Add: {', '.join(state['info']['names'][len(state['trajectory'])])}")]


@checked
def load_environment(min_turns: Turns = 1, max_turns: Turns = 3, power_per_turn: bool = True) -> Any:
    """`power_per_turn` raises each turn's likeness to the power before averaging; else the average is raised."""
    if min_turns > max_turns:
        raise ValueError(f"min_turns = {min_turns} is more than max_turns = {max_turns}.")

    def example(rng: random.Random) -> dict[str, Any]:
        pool = rng.sample(NAMES, len(NAMES))
        names = [
            [pool.pop() for _ in range(rng.randint(1, 3) if turn else 3)]
            for turn in range(rng.randint(min_turns, max_turns))
        ]
        return {"question": f"Start with: {', '.join(names[0])}", "info": {"names": names}}

    def order(completion: Any, info: dict[str, Any]) -> float:
        given, so_far, scores = iter(replies(completion)), [], []
        for names in info["names"]:
            so_far += [name.casefold() for name in names]
            scores.append(SequenceMatcher(None, words_of(between("list", next(given, ""))), sorted(so_far)).ratio())
        return fmean(score**POWER for score in scores) if power_per_turn else fmean(scores) ** POWER

    parser = tag_parser("list")
    rubric = vf.Rubric(funcs=[order], parser=parser)
    return AlphabetSort(**generated(example), system_prompt=SYSTEM_PROMPT, parser=parser, rubric=rubric)
