"""The run's record of the data and the environments that it was trained with, and from which step on."""

import msgspec

from rl_core import files
from rl_core.run.folder import RunFolder

NAMES = {"train": "training examples", "eval": "eval examples", "source": "source"}


def record(folder: RunFolder, step: int, label: str, fingerprints: dict[str, str]) -> list[str]:
    """Returns the keys whose fingerprints differ from the run's last."""
    last = latest(folder).get(label, {})
    if last != fingerprints:
        with folder.fingerprints.open("ab") as file:
            file.write(msgspec.json.encode({"step": step, "label": label, "fingerprints": fingerprints}) + b"\n")
    return [key for key in fingerprints if last.get(key, fingerprints[key]) != fingerprints[key]]


def latest(folder: RunFolder) -> dict[str, dict[str, str]]:
    """By environment, or under "sft"."""
    return {row["label"]: row["fingerprints"] for row in files.read_rows(folder.fingerprints)}


def last_change(folder: RunFolder, label: str, key: str) -> int:
    """Returns the step after which this fingerprint has been what it is now."""
    step, current = 0, None
    for row in files.read_rows(folder.fingerprints):
        if row["label"] == label and row["fingerprints"].get(key) != current:
            step, current = row["step"] if current else 0, row["fingerprints"].get(key)
    return step


def in_words(keys: list[str]) -> str:
    return " and ".join(NAMES[key] for key in keys)
