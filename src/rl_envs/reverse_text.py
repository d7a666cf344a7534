"""The model writes a few words backwards, letter by letter. The reward is the likeness to the true reversal."""

import random
from difflib import SequenceMatcher
from typing import Annotated, Any

import verifiers as vf
from pydantic import Field

from rl_envs._common import generate_datasets, tag_parser, validate_arguments
from rl_envs._words import WORDS

SYSTEM_PROMPT = 'Write the text backwards, letter by letter, in tags. For "red fox", write <answer>xof der</answer>'


def likeness(completion: Any, answer: str, parser: Any) -> float:
    reversed_text = parser.parse_answer(completion) or ""
    return SequenceMatcher(None, reversed_text, answer, autojunk=False).ratio()


@validate_arguments
def load_environment(words: Annotated[int, Field(ge=2, le=100)] = 3) -> Any:
    def make_example(rng: random.Random) -> dict[str, str]:
        text = " ".join(rng.sample(WORDS, words))
        return {"question": text, "answer": text[::-1]}

    parser = tag_parser("answer")
    rubric = vf.Rubric(funcs=[likeness], parser=parser)
    return vf.SingleTurnEnv(
        **generate_datasets(make_example), system_prompt=SYSTEM_PROMPT, parser=parser, rubric=rubric
    )
