"""These are the failures that Tercet can explain. The user sees the message alone, without a traceback."""

import difflib
from collections.abc import Iterable


class ExplainedError(Exception):
    """An error whose message names its cause, and whose class gives the command's exit status.

    `follow_up` points into the run folder: to the logs, or to the checkpoint from which to resume.
    It is a field of its own, so that a caller who deletes that folder can leave it out.
    """

    status = 1

    def __init__(self, message: str, follow_up: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.follow_up = follow_up

    def __str__(self) -> str:
        return f"{self.message}\n{self.follow_up}" if self.follow_up else self.message


class RunError(ExplainedError):
    """Something failed while running."""

    status = 1


class InputError(ExplainedError):
    """The user must change something."""

    status = 2


class NothingToLearn(RunError):
    """Nothing broke in Tercet, but further steps would teach the model nothing."""

    status = 3


class Interrupted(RunError):
    """The user or a scheduler has ended the run."""

    status = 130


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns the sentence that follows "unknown X". It names the nearest known word, or else all of them."""
    words = sorted(known)
    close = difflib.get_close_matches(word, words, n=1)
    if close:
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(words)}." if words else "It takes none."
