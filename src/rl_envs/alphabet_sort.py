"""The model keeps a list of names in alphabetical order. Each turn adds names, and is scored on the whole list."""

import random
from difflib import SequenceMatcher
from statistics import fmean
from typing import Annotated, Any, Literal

import verifiers as vf
from pydantic import Field

from rl_envs._common import generate_datasets, replies, tag_parser, text_in_tags, validate_arguments, words_of
from rl_envs._words import NAMES

SYSTEM_PROMPT = (
    "Keep a list of names in alphabetical order. Each time, write all of it like this: <list>Ann, Bob</list>"
)
WORKED_EXAMPLE = [
    {"role": "user", "content": "Start with: Liam, Bob, Eve"},
    {"role": "assistant", "content": "<list>Bob, Eve, Liam</list>"},
    {"role": "user", "content": "Add: Dan"},
    {"role": "assistant", "content": "<list>Bob, Dan, Eve, Liam</list>"},
]
POWER = 4  # the likeness is raised to this, so that a list which is nearly right earns little
FIRST_TURN_NAMES = 3
MAX_ADDED_NAMES = 3

TurnCount = Annotated[int, Field(ge=1, le=20)]


class AlphabetSort(vf.MultiTurnEnv):
    """This environment gives the model the next names of `info["names"]`, which has a list for each turn."""

    @vf.stop
    async def no_names_left(self, state: Any) -> bool:
        return len(state["trajectory"]) >= len(state["info"]["names"])

    async def env_response(self, messages: Any, state: Any, **_: Any) -> Any:
        turn = len(state["trajectory"])
        new_names = state["info"]["names"][turn]
        return [vf.UserMessage(content=f"Add: {', '.join(new_names)}")]


@validate_arguments
def load_environment(
    min_turns: TurnCount = 1,
    max_turns: TurnCount = 3,
    power_per_turn: bool = True,
    worked_example: bool = False,
    task: dict[Literal["power_per_turn"], bool] | None = None,
) -> Any:
    """`power_per_turn` raises each turn's likeness to the power before averaging; else the average is raised.

    The taskset of this name has that setting in its table `task`, so it may be there too.
    """
    power_per_turn = (task or {}).get("power_per_turn", power_per_turn)
    if min_turns > max_turns:
        raise ValueError(f"min_turns = {min_turns} is more than max_turns = {max_turns}.")

    def make_example(rng: random.Random) -> dict[str, Any]:
        unused_names = rng.sample(NAMES, len(NAMES))
        names_by_turn = []
        for turn in range(rng.randint(min_turns, max_turns)):
            count = FIRST_TURN_NAMES if turn == 0 else rng.randint(1, MAX_ADDED_NAMES)
            names_by_turn.append([unused_names.pop() for _ in range(count)])
        return {"question": f"Start with: {', '.join(names_by_turn[0])}", "info": {"names": names_by_turn}}

    def order(completion: Any, info: dict[str, Any], state: Any) -> float:
        scores = _likeness_by_turn(replies(completion), info["names"])
        if not power_per_turn:
            return fmean(scores) ** POWER
        for turn, score in zip(state["trajectory"], scores, strict=False):
            turn["reward"] = score**POWER / len(scores)  # its share, for an advantage that gives credit by turn
        return fmean(score**POWER for score in scores)

    parser = tag_parser("list")
    rubric = vf.Rubric(funcs=[order], parser=parser)
    return AlphabetSort(
        **generate_datasets(make_example),
        system_prompt=SYSTEM_PROMPT,
        few_shot=WORKED_EXAMPLE if worked_example else None,
        parser=parser,
        rubric=rubric,
    )


def _likeness_by_turn(model_replies: list[str], names_by_turn: list[list[str]]) -> list[float]:
    """Compares each turn's list with the sorted names so far. A turn that was never reached scores 0."""
    names_so_far = []
    scores = []
    for turn, new_names in enumerate(names_by_turn):
        names_so_far += [name.casefold() for name in new_names]
        reply = model_replies[turn] if turn < len(model_replies) else ""
        listed_names = words_of(text_in_tags("list", reply))
        scores.append(SequenceMatcher(None, listed_names, sorted(names_so_far)).ratio())
    return scores
