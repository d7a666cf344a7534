"""Failures that we can explain. The user sees the message alone, without a traceback."""

import difflib
from collections.abc import Iterable


class RunError(Exception):
    """Something failed while running. Exit status 1."""

    status = 1


class Stopped(RunError):
    """Nothing broke in Tercet, but going on would teach nothing."""

    status = 3


class Interrupted(RunError):
    """The user or a scheduler has ended the run."""

    status = 130


class InputError(Exception):
    """The user must change something. Exit status 2."""

    status = 2


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known word, or else all of them."""
    words = sorted(known)
    if close := difflib.get_close_matches(word, words, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(words)}." if words else "It takes none."
