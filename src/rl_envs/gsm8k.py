"""GSM8K has grade-school word problems (Cobbe et al. 2021, MIT licence). A right final number earns a reward of 1."""

from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import verifiers as vf
from datasets import Dataset

from rl_envs._common import replies
from rl_envs._data.cells import text_of
from rl_envs._data.columns import Columns
from rl_envs._data.layouts import Reader, Row
from rl_envs._data.tables import SUFFIXES, Table
from rl_envs._grading.numbers import final_number
from rl_envs._grading.statements import without_reasoning

SYSTEM_PROMPT = "Solve the problem step by step. Finish with a line of the form: #### <number>"


def correct(prompt: Any, completion: Any, answer: str, state: Any) -> float:
    reply = without_reasoning(replies(completion)[-1])
    number = final_number(reply, cut_off=bool(state.get("is_truncated")), question=prompt[-1]["content"])
    return float(number == Fraction(answer))


def load_environment(
    data_dir: str | None = None,
    num_train_examples: int = -1,
    num_eval_examples: int = -1,
    system_prompt: str = SYSTEM_PROMPT,
    max_turns: int = 1,
) -> Any:
    """`data_dir` holds two tables, named train and test. Without it the problems come from the Hub's openai/gsm8k."""
    if max_turns != 1:
        raise ValueError(f"max_turns = {max_turns!r}, but a GSM8K problem takes one turn. Set it to 1, or remove it.")
    for name, limit in (("num_train_examples", num_train_examples), ("num_eval_examples", num_eval_examples)):
        if not isinstance(limit, int) or limit < -1:
            raise ValueError(f"{name} = {limit!r}: it must be a whole number, or -1 for all.")

    return vf.SingleTurnEnv(
        dataset=_load_split(data_dir, "train", num_train_examples),
        eval_dataset=lambda: _load_split(data_dir, "test", num_eval_examples),
        system_prompt=system_prompt,
        rubric=vf.Rubric(funcs=[correct]),
    )


def _load_split(data_dir: str | None, split: str, limit: int) -> Any:
    """Returns a dataset of the split's first `limit` problems, or None if that leaves none. A limit of -1 takes all."""
    reader = Reader(_find_table(data_dir, split), Columns(prompt="question", answer="answer"))
    try:
        rows = list(islice(reader.rows(), None if limit == -1 else limit))
    except OSError as error:
        hint = "To work offline, pass --env.0.args.data_dir FOLDER. It must hold train.jsonl and test.jsonl."
        raise OSError(f"{error}\n{hint}") from None
    if not rows:
        return None
    return Dataset.from_list([_example(row) for row in rows])


def _find_table(data_dir: str | None, split: str) -> Table:
    if data_dir is None:
        return Table("openai/gsm8k", subset="main", split=split)
    folder = Path(str(data_dir)).expanduser()  # a folder's name such as 2024 arrives as a number
    for suffix in SUFFIXES:
        path = folder / f"{split}{suffix}"
        if path.exists():
            return Table(str(path))
    return Table(str(folder / f"{split}.jsonl"))  # reading it will say that it is missing


def _example(row: Row) -> dict[str, str]:
    answer = final_number(text_of(row.answer))
    if answer is None:
        raise ValueError(f'{row.where}: the answer holds no number. End it with "#### <number>".')
    return {"question": row.messages[-1]["content"], "answer": str(answer)}
