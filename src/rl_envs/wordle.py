"""Guess a word of five letters from feedback. The reward is 1 for the word, else up to 0.5 for the closest guess."""

import random
import re
from collections import Counter
from typing import Annotated, Any

import verifiers as vf
from datasets import Dataset
from pydantic import Field

from rl_envs._common import between, checked, replies, tag_parser
from rl_envs._words import WORDS

RULES = """\
Find my secret English word of five letters in {turns} guesses. Write each like this: <guess>lemon</guess>
I mark each letter: G if it is in the right place, Y if it belongs elsewhere, and X if it is not in the word."""
HELD_OUT = 50


def marks(guess: str, secret: str) -> str:
    """Each of the secret's letters earns one mark at most, and a G comes first."""
    spare = Counter(letter for letter, guessed in zip(secret, guess, strict=True) if letter != guessed)
    found = ""
    for guessed, letter in zip(guess, secret, strict=True):
        found += "G" if guessed == letter else "Y" if spare[guessed] > 0 else "X"
        spare[guessed] -= guessed != letter
    return found


def guess_in(text: str) -> str | None:
    guess = between("guess", text).lower()
    return guess if re.fullmatch("[a-z]{5}", guess) else None


def closeness(completion: Any, answer: str) -> float:
    marked = [marks(guess, answer) for guess in map(guess_in, replies(completion)) if guess]
    return (
        1.0 if "GGGGG" in marked else max((each.count("G") / 10 + each.count("Y") / 20 for each in marked), default=0)
    )


class Wordle(vf.MultiTurnEnv):
    @vf.stop
    async def found(self, state: Any) -> bool:
        return any(guess_in(replies(step["completion"])[-1]) == state["answer"] for step in state["trajectory"][-1:])

    async def env_response(self, messages: Any, state: Any, **_: Any) -> Any:
        guess = guess_in(replies(messages)[-1])
        text = (
            f"{' '.join(guess)}\n{' '.join(marks(guess, state['answer']))}"
            if guess
            else "I found no guess of five letters in tags."
        )
        return [vf.UserMessage(content=f"{text}\nGuesses left: {self.max_turns - len(state['trajectory'])}")]


@checked
def load_environment(max_turns: Annotated[int, Field(ge=1)] = 6) -> Any:
    rows = [
        {"question": RULES.format(turns=max_turns), "answer": word}
        for word in random.Random(0).sample(WORDS, len(WORDS))
    ]
    parser = tag_parser("guess")
    return Wordle(
        dataset=Dataset.from_list(rows[HELD_OUT:]),
        eval_dataset=Dataset.from_list(rows[:HELD_OUT]),
        parser=parser,
        rubric=vf.Rubric(funcs=[closeness], parser=parser),
        max_turns=max_turns,
    )
