"""Answer a question by searching and reading a corpus: a folder of documents, or else Wikipedia passages from SQuAD.

SQuAD 1.1 is by Rajpurkar et al. (2016), with questions and answers written by crowdworkers, under CC BY-SA 4.0.
"""

import random
import textwrap
from pathlib import Path
from typing import Annotated, Any

import bm25s
import verifiers as vf
from datasets import Dataset, load_dataset
from pydantic import Field

from rl_envs._common import checked, tag_parser, words_of
from rl_envs._tables import read_rows

SYSTEM_PROMPT = (
    "Search the documents, and read what looks useful. End with a few words, like this: <answer>Rome</answer>"
)
PAGE_CHARS, PREVIEW_CHARS, HITS = 1500, 120, 3
Pages = list[tuple[str, str]]  # a title and a text each


class Corpus:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._index = bm25s.BM25()
        self._index.index([words_of(f"{title} {text}") for title, text in pages], show_progress=False)

    def search(self, query: str) -> str:
        """Finds the pages that best match some words.

        Args:
            query: The words to look for.
        """
        scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(words_of(str(query))))
        best = [int(at) for at in (-scores).argsort(kind="stable")[:HITS] if scores[at] > 0]
        found = [
            f"page {at} ({self._pages[at][0]}): {' '.join(self._pages[at][1].split())[:PREVIEW_CHARS]}" for at in best
        ]
        return "\n".join(found) or "No page matches."

    def read(self, page: int) -> str:
        """Returns the whole text of a page.

        Args:
            page: The page's number, from a search.
        """
        if not (str(page).isdecimal() and int(page) < len(self._pages)):
            return f"There is no page {page}."
        return "\n".join(self._pages[int(page)])


def correct(completion: Any, info: dict[str, Any], parser: Any) -> float:
    def gist(text: str) -> list[str]:
        words = words_of(text)
        return [word for word in words if word not in ("a", "an", "the")] or words

    given = gist(parser.parse_answer(completion) or "")
    return float(bool(given) and given in map(gist, info["answers"]))


@checked
def load_environment(
    max_turns: Annotated[int, Field(ge=1)] = 6,
    num_questions: Annotated[int, Field(ge=-1)] = -1,
    corpus_dir: str | None = None,
    questions: str | None = None,
) -> Any:
    """`questions` is a JSONL or CSV file of questions and answers about the .txt and .md files under `corpus_dir`."""
    if bool(corpus_dir) != bool(questions):
        raise ValueError(
            "corpus_dir and questions go together: a folder of documents, and a file of questions on them."
        )
    pages, train, held_out = (
        _from_files(Path(corpus_dir).expanduser(), questions) if corpus_dir and questions else _from_hub()
    )
    corpus, parser = Corpus(pages), tag_parser("answer")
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
    pages = []
    for path in sorted(
        path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".txt", ".md") and path.is_file()
    ):
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
        pages += [(path.stem, page) for page in textwrap.wrap(text, PAGE_CHARS, replace_whitespace=False)]
    if not pages:
        raise ValueError(f"corpus_dir: {folder} holds no .txt or .md file with text.")
    answers: dict[str, list[str]] = {}  # a question that repeats has several right answers
    for row in read_rows(questions):
        if not row.answer:
            raise ValueError(f"{row.where}: no answer.")
        answers.setdefault(str(row.prompt), []).append(row.answer)
    examples = _shuffled(answers)
    return pages, examples[len(examples) // 10 :], examples[: len(examples) // 10]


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
