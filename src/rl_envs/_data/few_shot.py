"""This module chooses the training rows that every prompt shows as solved examples, and writes them as chat turns."""

import re
from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from rl_envs._data.cells import Message
from rl_envs._data.examples import Split, StoredExample
from rl_envs._data.splits import row_hash

LONG_ROW_FACTOR = 2  # a row that is this many times as long as the median is avoided, since every prompt pays for it
ENDS_IN_AN_OPENING = re.compile(r"""[\s(\[{>"'$]$""")  # a reply follows such a prefill without a space

WriteReply = Callable[[str], str]  # it turns a row's answer into a reply that the rewards accept


class FewShot(NamedTuple):
    turns: list[Message]
    shown_rows: list[int]  # the training rows whose answers the turns give away: the examples, and their duplicates


class _UsableRow(NamedTuple):
    row: int  # its place among the training rows
    split_hash: int
    question_hash: int
    answer_hash: int
    characters: int


def choose_few_shot(count: int, train: Split, held_out: Split, write_reply: WriteReply) -> FewShot:
    """Returns `count` training rows as turns. Raises ValueError if there are too few to spare so many."""
    if not count:
        return FewShot(turns=[], shown_rows=[])

    held_out_questions = {_question_hash(example) for example in held_out}
    question_hashes = []
    system_prompts = set()
    candidates = []
    for row, example in enumerate(train):
        question = _question_hash(example)
        question_hashes.append(question)
        system_prompts.add(_own_system_prompt(example))
        if example.answers and question not in held_out_questions:
            reply = write_reply(example.answers[0])
            characters = len(reply) + sum(len(message["content"]) for message in example.prompt)
            candidates.append(_UsableRow(row, example.split_hash, question, row_hash([reply]), characters))

    chosen = _choose(count, candidates)
    shown_questions = {candidate.question_hash for candidate in chosen}
    shown_rows = [row for row, question in enumerate(question_hashes) if question in shown_questions]
    if len(chosen) < count or len(shown_rows) == len(train):
        usable = len({candidate.question_hash for candidate in candidates})
        raise ValueError(
            f"few_shot = {count} is too many. The number of different rows that have an answer and are not held out "
            f"is {usable}, and some row must be left to train on. Lower few_shot, or add rows."
        )

    turns = []
    for candidate in chosen:
        turns += _as_turns(train[candidate.row], write_reply, keep_system_prompt=len(system_prompts) > 1)
    return FewShot(turns, shown_rows)


def _choose(count: int, candidates: list[_UsableRow]) -> list[_UsableRow]:
    """Takes rows in rounds, and each answer once in a round. So labels are covered evenly, and are mixed.

    A row's own hash ranks it, so the file's order does not matter, and a new row seldom displaces one.
    The highest hashes come first: they are the last to be held out, so another `eval_fraction` keeps them.
    """
    if not candidates:
        return []
    long_row = LONG_ROW_FACTOR * median(candidate.characters for candidate in candidates)

    def rank(candidate: _UsableRow) -> tuple[bool, int, int, int]:
        return candidate.characters > long_row, -candidate.split_hash, candidate.question_hash, candidate.answer_hash

    rounds: dict[_UsableRow, int] = {}
    seen_questions = set()
    seen_answers: Counter[int] = Counter()
    for candidate in sorted(candidates, key=rank):
        if candidate.question_hash not in seen_questions:
            seen_questions.add(candidate.question_hash)
            rounds[candidate] = seen_answers[candidate.answer_hash]
            seen_answers[candidate.answer_hash] += 1
    chosen = sorted(rounds, key=rounds.__getitem__)[:count]  # the sort is stable, so a round stays in order of rank

    # By rank, the commonest label would lead every round. The hash's low bits have nothing to do with the rank.
    return sorted(chosen, key=lambda candidate: (rounds[candidate], candidate.question_hash % 2**32))


def _question_hash(example: StoredExample) -> int:
    """Returns a hash that duplicates share. Like the split's, it leaves out system messages and the assistant's."""
    questions = [message["content"] for message in example.prompt if message["role"] == "user"]
    if not questions:
        raise ValueError("few_shot needs a message of the user in every row, but one row has none.")
    return row_hash(questions)


def _own_system_prompt(example: StoredExample) -> str:
    first = example.prompt[0]
    return first["content"] if first["role"] == "system" else ""


def _as_turns(example: StoredExample, write_reply: WriteReply, keep_system_prompt: bool) -> list[Message]:
    """Returns the row's chat with its reply.

    A chat has only one system message. If the rows' own ones differ, an example's therefore joins its question.
    """
    system_prompt = _own_system_prompt(example)
    turns = [dict(message) for message in example.prompt]
    if turns[0]["role"] == "system":
        del turns[0]
    if system_prompt and keep_system_prompt:
        question = next(message for message in turns if message["role"] == "user")
        question["content"] = f"{system_prompt}\n\n{question['content']}"

    reply = write_reply(example.answers[0])
    if turns[-1]["role"] == "assistant":
        prefill = turns.pop()["content"]
        reply = _continue_prefill(prefill, reply)
    return [*turns, {"role": "assistant", "content": reply}]


def _continue_prefill(prefill: str, reply: str) -> str:
    """Returns the whole message, of which the row has given the start."""
    opens_thinking = "<think>" in prefill and "</think>" not in prefill
    if opens_thinking or not prefill:  # the row has no thoughts with which to fill the block
        return reply
    if reply.startswith(("<", "{")):  # the prefill may already have begun the answer's tag, or its JSON object
        before, opening, after = prefill.rpartition(reply[0])
        if opening and reply.startswith(opening + after.rstrip()):
            return before + reply
    gap = "" if ENDS_IN_AN_OPENING.search(prefill) else " "
    return prefill + gap + reply
