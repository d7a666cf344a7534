"""A finding is the result of one check of the machine, with what to do about it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from rl_core.errors import InputError

Level = Literal["ok", "warning", "error"]  # an error is about something that the run cannot do without


@dataclass(frozen=True)
class Finding:
    """Holds the result of one check of the machine."""

    check: str
    level: Level
    text: str
    cure: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.cure}".strip()


def enforce(findings: Iterable[Finding], warn: Callable[[str], None]) -> None:
    """Refuses a run for its errors, all at once, and shows its warnings."""
    errors = []
    for finding in findings:
        if finding.level == "error":
            errors.append(str(finding))
        elif finding.level == "warning":
            warn(str(finding))
    if errors:
        raise InputError("\n".join(errors))
