"""GSM8K: grade-school word problems (Cobbe et al. 2021, MIT licence). The reward is 1 for the right final number."""

from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import verifiers as vf
from datasets import Dataset

from rl_envs._common import replies
from rl_envs._data.cells import text_of
from rl_envs._data.layouts import Columns, Reader, Row
from rl_envs._data.tables import SUFFIXES, Table
from rl_envs._grading.numbers import final_number
from rl_envs._grading.statements import without_reasoning

SYSTEM_PROMPT = "Solve the problem step by step. Finish with a line of the form: #### <number>"


def correct(prompt: Any, completion: Any, answer: str, state: Any) -> float:
    reply = without_reasoning(replies(completion)[-1])
    return float(final_number(reply, bool(state.get("is_truncated")), prompt[-1]["content"]) == Fraction(answer))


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

    def split(name: str, limit: int) -> Any:
        table = Table("openai/gsm8k", None, "main", name) if data_dir is None else _local_table(str(data_dir), name)
        try:
            rows = list(islice(Reader(table, Columns("question", "answer")).rows(), None if limit == -1 else limit))
        except OSError as error:
            cure = "To work offline, pass --env.0.args.data_dir FOLDER. It must hold train.jsonl and test.jsonl."
            raise OSError(f"{error}\n{cure}") from None
        return Dataset.from_list(list(map(_example, rows))) if rows else None

    return vf.SingleTurnEnv(
        dataset=split("train", num_train_examples),
        eval_dataset=lambda: split("test", num_eval_examples),
        system_prompt=system_prompt,
        rubric=vf.Rubric(funcs=[correct]),
    )


def _local_table(folder: str, split: str) -> Table:
    paths = [Path(folder).expanduser() / f"{split}{suffix}" for suffix in SUFFIXES]
    return Table(str(next(filter(Path.exists, paths), paths[0])))


def _example(row: Row) -> dict[str, str]:
    if (answer := final_number(text_of(row.answer))) is None:
        raise ValueError(f'{row.where}: the answer holds no number. End it with "#### <number>".')
    return {"question": row.messages[-1]["content"], "answer": str(answer)}
