"""A run records fingerprints of its data and its environments, so that a resume can tell what has changed."""

import msgspec

from rl_core import files
from rl_core.run.folder import RunFolder

DESCRIPTIONS = {"train": "training examples", "eval": "eval examples", "source": "source"}


def record(folder: RunFolder, step: int, label: str, fingerprints: dict[str, str]) -> list[str]:
    """Records an environment's fingerprints if they are new, and returns the keys whose fingerprint has changed."""
    previous = latest(folder).get(label, {})
    if previous != fingerprints:
        row = {"step": step, "label": label, "fingerprints": fingerprints}
        with folder.fingerprints.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")
    return [key for key in fingerprints if key in previous and previous[key] != fingerprints[key]]


def latest(folder: RunFolder) -> dict[str, dict[str, str]]:
    """Returns the newest fingerprints by the environment's label. Those of SFT's data are under "sft"."""
    return {row["label"]: row["fingerprints"] for row in files.read_rows(folder.fingerprints)}


def last_change(folder: RunFolder, label: str, key: str) -> int:
    """Returns the step after which this fingerprint has been what it is now, or 0 if it has never changed."""
    changed_after = 0
    current = None
    for row in files.read_rows(folder.fingerprints):
        if row["label"] != label:
            continue
        fingerprint = row["fingerprints"].get(key)
        if fingerprint != current:
            changed_after = row["step"] if current else 0
            current = fingerprint
    return changed_after


def in_words(keys: list[str]) -> str:
    """Names these keys for a message, as in "training examples and source"."""
    return " and ".join(DESCRIPTIONS[key] for key in keys)
