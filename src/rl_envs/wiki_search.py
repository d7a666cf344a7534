"""Answer a question by searching and reading a corpus: a folder of documents, or else Wikipedia passages from SQuAD.

SQuAD 1.1 is by Rajpurkar et al. (2016), with questions and answers written by crowdworkers, under CC BY-SA 4.0.
"""

import random
from pathlib import Path
from typing import Annotated, Any

import verifiers as vf
from datasets import Dataset, load_dataset
from pydantic import Field

from rl_envs._common import checked, tag_parser
from rl_envs._data import splits
from rl_envs._data.examples import read_examples
from rl_envs._data.layouts import Columns, Reader
from rl_envs._data.tables import Table
from rl_envs._grading.rewards import Exact
from rl_envs._notes import LISTENER
from rl_envs._search import SYSTEM_PROMPT, Corpus, Mode, Search, correct

Pages = list[tuple[str, str]]  # a title and a text each


@checked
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
    pages, train, held_out = (
        _from_files(Path(corpus_dir).expanduser(), questions) if corpus_dir and questions else _from_hub()
    )
    corpus, parser = Search(pages, search_mode), tag_parser("answer")
    return vf.ToolEnv(
        dataset=Dataset.from_list(train if num_questions < 0 else train[:num_questions]),
        eval_dataset=Dataset.from_list(held_out) if held_out else None,
        system_prompt=SYSTEM_PROMPT,
        tools=[corpus.search, corpus.read],
        max_turns=max_turns,
        parser=parser,
        rubric=vf.Rubric(funcs=[correct], parser=parser),
    )


def _from_files(folder: Path, questions: str) -> tuple[Pages, list[Any], list[Any]]:
    pages = Corpus(folder).pages
    answers: dict[str, list[str]] = {}  # a question that repeats has several right answers
    reader = Reader(Table(questions), Columns())
    for example in read_examples(reader, Exact().check):
        answers.setdefault(example.prompt[-1]["content"], []).extend(example.answers)
    reader.tell_left_out(LISTENER.get())
    examples = _shuffled(answers)
    if splits.RULE.get() == splits.DRAWN:
        return pages, examples[len(examples) // 10 :], examples[: len(examples) // 10]
    is_held = [splits.is_held_out(splits.row_hash([each["question"]]), 0.1) for each in examples]
    held_out = [each for each, held in zip(examples, is_held, strict=True) if held]
    train = [each for each, held in zip(examples, is_held, strict=True) if not held]
    return (pages, train, held_out) if train else (pages, held_out, [])


def _from_hub() -> tuple[Pages, list[Any], list[Any]]:
    try:
        splits = [list(load_dataset("rajpurkar/squad", split=name)) for name in ("train", "validation")]
    except Exception as error:
        raise OSError(
            f"cannot load rajpurkar/squad from the Hugging Face Hub: {error}\n"
            "To work offline, set the args corpus_dir and questions."
        ) from error
    pages = dict.fromkeys((row["title"].replace("_", " "), row["context"]) for rows in splits for row in rows)
    # Its questions were written beside a passage, and many make sense only with their topic.
    train, held_out = (
        _shuffled(
            {f"On {row['title'].replace('_', ' ')}: {row['question'].strip()}": row["answers"]["text"] for row in rows}
        )
        for rows in splits
    )
    return list(pages), train, held_out


def _shuffled(answers: dict[str, list[str]]) -> list[Any]:
    questions = random.Random(0).sample(sorted(answers), len(answers))
    return [{"question": question, "info": {"answers": answers[question]}} for question in questions]
