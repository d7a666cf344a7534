"""Reads a run's evals, and says what each may be used for. Whatever shows or ranks an eval asks here."""

from typing import Any

from rl_core import files
from rl_core.run_folder import RunFolder

Row = dict[str, Any]  # of evals.jsonl


def read_evals(folder: RunFolder) -> list[Row]:
    """The evals proper, without the baseline, which is on training examples."""
    return [row for row in files.read_rows(folder.evals) if row["split"] == "eval"]


def missing_rollouts(row: Row) -> int:
    """A row without the field is of run folder format 1, whose rewards leave out every failed rollout."""
    return row["missing"] if "missing" in row else round(row["errors"] * row["rollouts"])


def flaw(row: Row) -> str:
    """Says why the eval supports no claim, for better or worse. It is empty if the eval is sound."""
    if missing := missing_rollouts(row):
        return f"{missing:,} of {row['rollouts']:,} rollouts are missing"
    return "it is broken" if row["verdict"] == "broken" else ""


def same_test(row: Row, other: Row) -> bool:
    """Whether two evals had the same examples, settings and environment."""
    return row.get("fingerprint") == other.get("fingerprint")
