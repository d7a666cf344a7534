"""The model answers a question by searching and reading a folder of documents, or Wikipedia passages from SQuAD.

SQuAD 1.1 is by Rajpurkar et al. (2016), with questions and answers written by crowdworkers, under CC BY-SA 4.0.
"""

import random
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import verifiers as vf
from datasets import Dataset, load_dataset
from pydantic import Field

from rl_envs._common import tag_parser, validate_arguments
from rl_envs._data import splits
from rl_envs._data.columns import Columns
from rl_envs._data.examples import read_examples
from rl_envs._data.layouts import Reader
from rl_envs._data.tables import Table
from rl_envs._grading.rewards import Exact
from rl_envs._notes import LISTENER
from rl_envs._search import SYSTEM_PROMPT, Corpus, Mode, Page, Search, correct

EVAL_FRACTION = 0.1  # of a user's questions


class _SearchData(NamedTuple):
    pages: list[Page]
    train: list[dict[str, Any]]
    held_out: list[dict[str, Any]]


@validate_arguments
def load_environment(
    max_turns: Annotated[int, Field(ge=1)] = 6,
    num_questions: Annotated[int, Field(ge=-1)] = -1,
    corpus_dir: str | None = None,
    questions: str | None = None,
    search_mode: Mode = "keyword",
) -> Any:
    """`questions` is a table of questions and answers about the .txt and .md files under `corpus_dir`."""
    if bool(corpus_dir) != bool(questions):
        raise ValueError(
            "corpus_dir and questions go together: a folder of documents, and a file of questions on them."
        )
    if corpus_dir and questions:
        pages, train, held_out = _from_files(Path(corpus_dir).expanduser(), questions)
    else:
        pages, train, held_out = _from_hub()
    if num_questions >= 0:
        train = train[:num_questions]

    search = Search(pages, search_mode)
    parser = tag_parser("answer")
    return vf.ToolEnv(
        dataset=Dataset.from_list(train),
        eval_dataset=Dataset.from_list(held_out) if held_out else None,
        system_prompt=SYSTEM_PROMPT,
        tools=[search.search, search.read],
        max_turns=max_turns,
        parser=parser,
        rubric=vf.Rubric(funcs=[correct], parser=parser),
    )


def _from_files(folder: Path, questions: str) -> _SearchData:
    pages = Corpus(folder).pages
    answers_by_question: dict[str, list[str]] = {}  # a question that repeats has several right answers
    reader = Reader(Table(questions), Columns())
    for example in read_examples(reader, Exact().check):
        question = example.prompt[-1]["content"]
        answers_by_question.setdefault(question, []).extend(example.answers)
    reader.report_unused_columns(LISTENER.get())
    examples = _shuffled_examples(answers_by_question)

    if splits.RULE.get() == splits.DRAWN:
        eval_size = len(examples) // 10
        return _SearchData(pages, train=examples[eval_size:], held_out=examples[:eval_size])
    train = []
    held_out = []
    for row in examples:
        if splits.is_held_out(splits.row_hash([row["question"]]), EVAL_FRACTION):
            held_out.append(row)
        else:
            train.append(row)
    if not train:  # a file of a few rows may fall wholly on one side
        return _SearchData(pages, train=held_out, held_out=[])
    return _SearchData(pages, train, held_out)


def _from_hub() -> _SearchData:
    try:
        train_rows = list(load_dataset("rajpurkar/squad", split="train"))
        validation_rows = list(load_dataset("rajpurkar/squad", split="validation"))
    except Exception as error:
        raise OSError(
            f"cannot load rajpurkar/squad from the Hugging Face Hub: {error}\n"
            "To work offline, set the args corpus_dir and questions."
        ) from error
    distinct_pages = dict.fromkeys(Page(_squad_title(row), row["context"]) for row in train_rows + validation_rows)
    return _SearchData(list(distinct_pages), _squad_examples(train_rows), _squad_examples(validation_rows))


def _squad_title(row: dict[str, Any]) -> str:
    return row["title"].replace("_", " ")


def _squad_examples(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    answers_by_question = {}
    for row in rows:
        # SQuAD's questions were written beside a passage, and many make sense only with their topic.
        question = f"On {_squad_title(row)}: {row['question'].strip()}"
        answers_by_question[question] = row["answers"]["text"]
    return _shuffled_examples(answers_by_question)


def _shuffled_examples(answers_by_question: dict[str, list[str]]) -> list[dict[str, Any]]:
    questions = random.Random(0).sample(sorted(answers_by_question), len(answers_by_question))
    return [{"question": question, "info": {"answers": answers_by_question[question]}} for question in questions]
