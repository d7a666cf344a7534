"""This module lets a model search and read documents, by keywords (BM25), by embeddings, or by both."""

import os
import textwrap
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import bm25s
import numpy as np
import regex
import verifiers as vf

from rl_envs._common import tag_parser, words_of
from rl_envs._data.tables import open_text
from rl_envs._grading.texts import normalize

SYSTEM_PROMPT = (
    "Search the documents, and read what looks useful. End with a few words, like this: <answer>Rome</answer>"
)
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PAGE_CHARACTERS = 1500
PREVIEW_CHARACTERS = 120
MAX_HITS = 3
EMBEDDING_BATCH_SIZE = 32
FUSION_OFFSET = 60  # the constant k of reciprocal rank fusion

ARTICLES = ("a", "an", "the")
ANSWER_WORD = regex.compile(
    r"""
    (?<!\w) -? \d+ (?:\.\d+)* (?!\w)    # a number keeps its sign and its decimals
    | \w+ [+#]*                         # a word keeps the end of C++ or C#
    """,
    regex.VERBOSE,
)

Mode = Literal["keyword", "embedding", "hybrid"]
Documents = str | os.PathLike[str] | Iterable[str | Mapping[str, str]]


class Page(NamedTuple):
    title: str  # of its document
    text: str


class Corpus:
    """A corpus holds documents, and cuts them into pages that are short enough for a model to read."""

    def __init__(self, documents: Documents) -> None:
        """Takes a folder of .txt and .md files, or texts, each alone or as {"title": ..., "text": ...}."""
        if isinstance(documents, str | os.PathLike):
            documents = _read_folder(Path(documents).expanduser())
        self.documents = [_read_document(document) for document in documents]
        self.pages = []
        for document in self.documents:
            for text in textwrap.wrap(document["text"], PAGE_CHARACTERS, replace_whitespace=False):
                self.pages.append(Page(document["title"], text))
        if not self.pages:
            raise ValueError("the corpus holds no text.")


class Search:
    """This indexes pages. Its methods `search` and `read` are the model's tools, and it sees their docstrings."""

    def __init__(self, pages: list[Page], mode: Mode, embedding_model: str = EMBEDDING_MODEL) -> None:
        if mode not in get_args(Mode):
            raise ValueError(f'there is no search mode "{mode}". Choose from: {", ".join(get_args(Mode))}.')
        self._pages = pages
        texts = [f"{page.title} {page.text}" for page in pages]
        self._indexes: list[_KeywordIndex | _EmbeddingIndex] = []
        if mode in ("keyword", "hybrid"):
            self._indexes.append(_KeywordIndex(texts))
        if mode in ("embedding", "hybrid"):
            self._indexes.append(_EmbeddingIndex(texts, embedding_model))

    def search(self, query: str) -> str:
        """Finds the pages that best match some words.

        Args:
            query: The words to look for.
        """
        lines = []
        for number in self._best_pages(str(query)):
            page = self._pages[number]
            preview = " ".join(page.text.split())[:PREVIEW_CHARACTERS]
            lines.append(f"page {number} ({page.title}): {preview}")
        return "\n".join(lines) or "No page matches."

    def read(self, page: int) -> str:
        """Returns the whole text of a page.

        Args:
            page: The page's number, from a search.
        """
        if not str(page).isdecimal() or int(page) >= len(self._pages):
            return f"There is no page {page}."
        title, text = self._pages[int(page)]
        return f"{title}\n{text}"

    def _best_pages(self, query: str) -> list[int]:
        """Merges the rankings of the indexes by reciprocal rank fusion, and returns the numbers of the top pages."""
        scores = np.zeros(len(self._pages))
        for index in self._indexes:
            ranking = index.rank(query)
            ranks = 1 + np.arange(len(ranking))
            scores[ranking] += 1 / (FUSION_OFFSET + ranks)
        return [int(number) for number in _best_first(scores)[:MAX_HITS] if scores[number] > 0]


class _KeywordIndex:
    """This ranks texts by BM25."""

    def __init__(self, texts: list[str]) -> None:
        self._bm25 = bm25s.BM25()
        self._bm25.index([words_of(text) for text in texts], show_progress=False)

    def rank(self, query: str) -> np.ndarray:
        """Returns the indices of the texts that share a word with the query, best first."""
        scores = self._bm25.get_scores_from_ids(self._bm25.get_tokens_ids(words_of(query)))
        return _best_first(scores)[: np.count_nonzero(scores > 0)]


class _EmbeddingIndex:
    """This ranks texts by the cosine similarity of their embeddings. It runs on the CPU, since the GPUs are taken."""

    def __init__(self, texts: list[str], model_name: str) -> None:
        from transformers import AutoModel, AutoTokenizer  # late: keyword search needs no torch

        self._model = AutoModel.from_pretrained(model_name).float().requires_grad_(False)
        self._tokenizer = AutoTokenizer.from_pretrained(model_name)
        self._lock = threading.Lock()  # tools are called from several threads
        starts = range(0, len(texts), EMBEDDING_BATCH_SIZE)
        batches = [self._embed(texts[start : start + EMBEDDING_BATCH_SIZE]) for start in starts]
        self._vectors = np.concatenate(batches)  # [texts, hidden]

    def rank(self, query: str) -> np.ndarray:
        """Returns the indices of all texts, best first."""
        query_vector = self._embed([query])[0]
        return _best_first(self._vectors @ query_vector)

    def _embed(self, texts: list[str]) -> np.ndarray:
        """Returns for each text the mean of its tokens' hidden states, scaled to unit length."""
        with self._lock:
            inputs = self._tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
            hidden_states = self._model(**inputs).last_hidden_state  # [texts, tokens, hidden]
            mask = inputs["attention_mask"][..., None]  # [texts, tokens, 1]
            sums = (hidden_states * mask).sum(1).numpy()
        return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)


def _best_first(scores: np.ndarray) -> np.ndarray:
    return (-scores).argsort(kind="stable")


class SearchEnv(vf.ToolEnv):
    """In this environment the model answers an example's `question` with the tools `search` and `read`."""

    def __init__(
        self,
        corpus: Corpus | Documents,
        mode: Mode = "keyword",
        embedding_model: str = EMBEDDING_MODEL,
        max_turns: int = 6,
        **settings: Any,
    ) -> None:
        """`settings` are those of a verifiers ToolEnv.

        Unless they hold a rubric, the reward is 1 for the example's `answer`, ignoring case, punctuation and articles.
        """
        if not isinstance(corpus, Corpus):
            corpus = Corpus(corpus)
        search = Search(corpus.pages, mode, embedding_model)
        tools = [search.search, search.read, *settings.pop("tools", [])]
        parser = settings.pop("parser", None) or tag_parser("answer")
        settings.setdefault("system_prompt", SYSTEM_PROMPT)
        settings.setdefault("rubric", vf.Rubric(funcs=[correct], parser=parser))
        super().__init__(tools=tools, max_turns=max_turns, parser=parser, **settings)


def correct(completion: Any, answer: str, info: dict[str, Any], parser: Any) -> float:
    """Gives 1 if the model's answer has the words of `answer`, or of one of `info["answers"]` if there are any."""
    words = _significant_words(parser.parse_answer(completion) or "")
    if not words:
        return 0.0
    right_answers = (info or {}).get("answers") or [answer]
    return float(any(words == _significant_words(right_answer) for right_answer in right_answers))


def _significant_words(text: str) -> list[str]:
    """Returns the words without case and punctuation, and without articles unless there is nothing else."""
    words = ANSWER_WORD.findall(normalize(str(text)))
    return [word for word in words if word not in ARTICLES] or words


def _read_document(document: str | Mapping[str, str]) -> dict[str, str]:
    if isinstance(document, str):
        return {"title": "", "text": document}
    if not isinstance(document, Mapping) or not isinstance(document.get("text"), str):
        raise ValueError(f'a document must be a text, or have one under "text": {document!r:.80}')
    return {"title": str(document.get("title", "")), "text": document["text"]}


def _read_folder(folder: Path) -> list[dict[str, str]]:
    documents = []
    for path in sorted(folder.rglob("[!.]*")):  # hidden files are skipped
        if path.suffix.lower() in (".txt", ".md") and path.is_file():
            with open_text(path) as text:
                documents.append({"title": path.stem, "text": text.read()})
    if not any(document["text"].strip() for document in documents):
        raise ValueError(f"{folder} holds no .txt or .md file with text.")
    return documents
