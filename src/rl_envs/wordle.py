"""The model guesses a word of five letters from feedback.

The reward is 1 for the word, and otherwise up to 0.5 for the closest guess.
"""

import random
import re
from collections import Counter
from typing import Annotated, Any

import verifiers as vf
from datasets import Dataset
from pydantic import Field

from rl_envs._common import replies, tag_parser, text_in_tags, validate_arguments
from rl_envs._words import WORDS

RULES = """\
Find my secret English word of five letters in {turns} guesses. Write each like this: <guess>lemon</guess>
I mark each letter: G if it is in the right place, Y if it belongs elsewhere, and X if it is not in the word."""
EVAL_WORDS = 50


def marks(guess: str, secret: str) -> str:
    """Returns G, Y or X for each letter. Each of the secret's letters earns one mark at most, and a G comes first."""
    pairs = list(zip(guess, secret, strict=True))
    unmatched = Counter(letter for guessed, letter in pairs if guessed != letter)
    result = ""
    for guessed, letter in pairs:
        if guessed == letter:
            result += "G"
        elif unmatched[guessed] > 0:
            result += "Y"
            unmatched[guessed] -= 1
        else:
            result += "X"
    return result


def guess_in(text: str) -> str | None:
    """Returns the guess in a reply, or None if it has no word of five letters in tags."""
    guess = text_in_tags("guess", text).lower()
    return guess if re.fullmatch("[a-z]{5}", guess) else None


def closeness(completion: Any, answer: str) -> float:
    best_score = 0.0
    for reply in replies(completion):
        guess = guess_in(reply)
        if not guess:
            continue
        result = marks(guess, answer)
        if result == "GGGGG":
            return 1.0
        best_score = max(best_score, result.count("G") / 10 + result.count("Y") / 20)
    return best_score


class Wordle(vf.MultiTurnEnv):
    """This environment marks each guess, until the word is found or the turns run out."""

    @vf.stop
    async def found(self, state: Any) -> bool:
        if not state["trajectory"]:
            return False
        last_turn = state["trajectory"][-1]
        return guess_in(replies(last_turn["completion"])[-1]) == state["answer"]

    async def env_response(self, messages: Any, state: Any, **_: Any) -> Any:
        guess = guess_in(replies(messages)[-1])
        if guess:
            result = marks(guess, state["answer"])
            feedback = f"{' '.join(guess)}\n{' '.join(result)}"
        else:
            feedback = "I found no guess of five letters in tags."
        guesses_left = self.max_turns - len(state["trajectory"])
        return [vf.UserMessage(content=f"{feedback}\nGuesses left: {guesses_left}")]


@validate_arguments
def load_environment(max_turns: Annotated[int, Field(ge=1)] = 6) -> Any:
    words = random.Random(0).sample(WORDS, len(WORDS))
    rows = [{"question": RULES.format(turns=max_turns), "answer": word} for word in words]
    parser = tag_parser("guess")
    return Wordle(
        dataset=Dataset.from_list(rows[EVAL_WORDS:]),
        eval_dataset=Dataset.from_list(rows[:EVAL_WORDS]),
        parser=parser,
        rubric=vf.Rubric(funcs=[closeness], parser=parser),
        max_turns=max_turns,
    )
