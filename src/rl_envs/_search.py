"""Documents that a model can search and read, by keywords, by embeddings, or by both."""

import os
import textwrap
import threading
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import bm25s
import numpy as np
import regex
import verifiers as vf

from rl_envs._common import tag_parser, words_of
from rl_envs._data.tables import open_text
from rl_envs._grading.texts import plain

SYSTEM_PROMPT = (
    "Search the documents, and read what looks useful. End with a few words, like this: <answer>Rome</answer>"
)
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PAGE_CHARS, PREVIEW_CHARS, HITS = 1500, 120, 3
FUSION_OFFSET = 60  # of reciprocal rank fusion
Mode = Literal["keyword", "embedding", "hybrid"]
Documents = str | os.PathLike[str] | Iterable[str | Mapping[str, str]]


class Corpus:
    def __init__(self, documents: Documents) -> None:
        """A folder of .txt and .md files; or texts, each alone or as {"title": ..., "text": ...}."""
        listed = _read(Path(documents).expanduser()) if isinstance(documents, str | os.PathLike) else documents
        self.documents = [_document(each) for each in listed]
        self.pages = [
            (each["title"], page)
            for each in self.documents
            for page in textwrap.wrap(each["text"], PAGE_CHARS, replace_whitespace=False)
        ]
        if not self.pages:
            raise ValueError("the corpus holds no text.")


class Search:
    """Its two tools are what the model sees."""

    def __init__(self, pages: list[tuple[str, str]], mode: Mode, embedding_model: str = EMBEDDING_MODEL) -> None:
        if mode not in get_args(Mode):
            raise ValueError(f'there is no search mode "{mode}". Choose from: {", ".join(get_args(Mode))}.')
        self._pages, self._mode, self._embedding_model = pages, mode, embedding_model
        self._lock, texts = threading.Lock(), [f"{title} {text}" for title, text in pages]
        if mode != "embedding":
            self._index = bm25s.BM25()
            self._index.index([words_of(text) for text in texts], show_progress=False)
        if mode != "keyword":
            self._vectors = np.concatenate([self._embed(texts[at : at + 32]) for at in range(0, len(texts), 32)])

    def search(self, query: str) -> str:
        """Finds the pages that best match some words.

        Args:
            query: The words to look for.
        """
        found = [
            f"page {at} ({self._pages[at][0]}): {' '.join(self._pages[at][1].split())[:PREVIEW_CHARS]}"
            for at in self._best(str(query))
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

    def _best(self, query: str) -> list[int]:
        rankings = []
        if self._mode != "embedding":
            scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(words_of(query)))
            rankings.append((-scores).argsort(kind="stable")[: (scores > 0).sum()])
        if self._mode != "keyword":
            rankings.append((-(self._vectors @ self._embed([query])[0])).argsort(kind="stable"))
        fused = np.zeros(len(self._pages))
        for ranking in rankings:
            fused[ranking] += 1 / (FUSION_OFFSET + 1 + np.arange(len(ranking)))
        return [int(at) for at in (-fused).argsort(kind="stable")[:HITS] if fused[at]]

    @cached_property
    def _encoder(self) -> tuple[Any, Any]:
        from transformers import AutoModel, AutoTokenizer  # late: keyword search needs no torch

        model = AutoModel.from_pretrained(self._embedding_model).float().requires_grad_(False)
        return AutoTokenizer.from_pretrained(self._embedding_model), model

    def _embed(self, texts: list[str]) -> np.ndarray:
        """The mean of the tokens' states, at unit length. On the CPU, since the GPUs are planned for."""
        with self._lock:
            tokenizer, model = self._encoder
            inputs = tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
            sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1).numpy()
        return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-12)


class SearchEnv(vf.ToolEnv):
    def __init__(
        self,
        corpus: Corpus | Documents,
        mode: Mode = "keyword",
        embedding_model: str = EMBEDDING_MODEL,
        max_turns: int = 6,
        **settings: Any,
    ) -> None:
        """The model answers an example's `question` with `search` and `read` tools. `settings` are a ToolEnv's.

        Unless they hold a rubric, the reward is 1 for the example's `answer`, ignoring case, punctuation and articles.
        """
        search = Search((corpus if isinstance(corpus, Corpus) else Corpus(corpus)).pages, mode, embedding_model)
        parser, tools = settings.pop("parser", None) or tag_parser("answer"), settings.pop("tools", [])
        defaults = {"system_prompt": SYSTEM_PROMPT, "rubric": vf.Rubric(funcs=[correct], parser=parser)}
        tools = [search.search, search.read, *tools]
        super().__init__(tools=tools, max_turns=max_turns, parser=parser, **defaults | settings)


def correct(completion: Any, answer: str, info: dict[str, Any], parser: Any) -> float:
    def gist(text: str) -> list[str]:
        words = regex.findall(r"(?<!\w)-?\d+(?:\.\d+)*(?!\w)|\w+[+#]*", plain(str(text)))
        return [word for word in words if word not in ("a", "an", "the")] or words

    given = gist(parser.parse_answer(completion) or "")
    return float(bool(given) and given in map(gist, (info or {}).get("answers") or [answer]))


def _document(given: str | Mapping[str, str]) -> dict[str, str]:
    found = {"text": given} if isinstance(given, str) else given
    if not (isinstance(found, Mapping) and isinstance(found.get("text"), str)):
        raise ValueError(f'a document must be a text, or have one under "text": {given!r:.80}')
    return {"title": str(found.get("title", "")), "text": found["text"]}


def _read(folder: Path) -> list[dict[str, str]]:
    documents = []
    for path in sorted(
        each for each in folder.rglob("[!.]*") if each.suffix.lower() in (".txt", ".md") and each.is_file()
    ):
        with open_text(path) as text:
            documents.append({"title": path.stem, "text": text.read()})
    if not any(each["text"].strip() for each in documents):
        raise ValueError(f"{folder} holds no .txt or .md file with text.")
    return documents
