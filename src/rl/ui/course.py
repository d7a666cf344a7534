"""How a run is going: its curves, its verdict and warnings, and what it uses of the machine."""

import subprocess
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import psutil

from orchestrator.verdict import ADVICE
from rl.state import last_word
from rl_core import eval_rows, files
from rl_core.run_folder import RunFolder

POINTS, WARNINGS = 500, 20
KEYS = ("reward/mean", "entropy", "mismatch_kl", "length/mean", "groups/flat", "speed/sampled")
SFT_KEYS = ("loss", "val/loss", "entropy", "grad_norm", "speed/trained")
VERDICTS = {
    "learnable": "RL can learn this task: the rollouts of an example differ in reward.",
    "too_hard": "The task is too hard for this model: almost no rollout earns a reward.",
    "too_easy": "The model already solves this task, so there is little to learn.",
    "no_signal": "The rollouts of an example all score alike, so there is nothing to learn from.",
    "broken": "Every rollout fails, or most get no reply.",
}

Series = dict[str, list[tuple[int, float]]]


def curves(folder: RunFolder) -> Series:
    """Long ones are averaged over runs of steps."""
    found = dict(_metric_curves(folder.metrics, _version(folder.metrics)))
    rows = eval_rows.read_evals(folder)
    latest = {row["env"]: row for row in rows}
    for row in rows:
        if not eval_rows.flaw(row):
            name = row["env"] if eval_rows.same_test(row, latest[row["env"]]) else f"{row['env']}, before it changed"
            found.setdefault(f"eval/{name}", []).append((row["step"], row["reward"]))
    return found


def plain_verdict(report: dict[str, Any]) -> dict[str, Any]:
    needs_advice = report["verdict"] != "learnable" or report["errors"]
    words = [VERDICTS.get(report["verdict"]), report["placing"], needs_advice and ADVICE.get(report["cause"])]
    example = report["error"] or (report["example"] if needs_advice else "")
    return {"env": report["env"], "good": not needs_advice, "text": " ".join(filter(None, words)), "example": example}


def verdicts(folder: RunFolder) -> list[dict[str, Any]]:
    """From before training."""
    rows = [*files.read_rows(folder.baselines)]
    return [plain_verdict(row) for row in {row["env"]: row for row in rows if row["verdict"]}.values()]


def warnings(folder: RunFolder) -> list[str]:
    texts = [text for path in folder.logs.glob("events*.jsonl") for text in _warnings(path, _version(path))]
    return [text for text in dict.fromkeys(reversed(texts)) if not text.startswith("baseline of")][:WARNINGS]


def usage(folder: RunFolder) -> dict[str, Any]:
    """The processor and the GPUs are the whole machine's."""
    resident, word, memory = 0, last_word(folder), psutil.virtual_memory()
    with suppress(psutil.Error):
        for process in psutil.Process(word.pid).children(recursive=True) if word and word.pid else ():
            resident += process.memory_info().rss
    gpus = []
    query = ["nvidia-smi", "--query-gpu=index,utilization.gpu,memory.used,memory.total", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=5).stdout.splitlines()
        gpus = ["GPU {}: {} busy, {} of {}".format(*line.split(", ")) for line in lines]
    return {"cpu": psutil.cpu_percent(), "memory": resident, "machine_memory": memory.total, "gpus": gpus}


def _version(path: Path) -> tuple[int, int]:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else (0, 0)


@lru_cache(maxsize=32)
def _metric_curves(path: Path, version: tuple[int, int]) -> Series:
    points: Series = defaultdict(list)
    for row in files.read_rows(path):
        row["reward/mean"] = row.get("reward/unfiltered", row["reward/mean"])
        for key in SFT_KEYS if "val/loss" in row else KEYS:
            if row.get(key) is not None:
                points[key].append((row["step"], row[key]))
    return {key: _thinned(own) for key, own in points.items()}


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    size = -(-len(points) // POINTS)
    runs = (points[at : at + size] for at in range(0, len(points), size))
    return [(run[-1][0], fmean(value for _, value in run)) for run in runs]


@lru_cache(maxsize=32)
def _warnings(path: Path, version: tuple[int, int]) -> list[str]:
    lines = [line for line in path.read_bytes().split(b"\n")[:-1] if b'"kind":"status"' not in line]
    found = []
    for line in lines:
        with suppress(ValueError):
            event = msgspec.json.decode(line)
            found += [event["text"]] * (event["kind"] in ("warning", "caveat"))
    return found
