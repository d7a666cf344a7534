"""How a run is going: its curves, its verdict and warnings, and what it uses of the machine."""

import subprocess
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from orchestrator.metrics.verdict import ADVICE
from rl_core import files
from rl_core.events import WARNING_KINDS, decode_events
from rl_core.run import history, state
from rl_core.run.folder import RunFolder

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
    found = dict(_metric_curves(folder.path, _version(folder.metrics)))
    records = history.evals(folder)
    latest = {record.env: record for record in records}
    for record in records:
        if record.score is not None:
            name = record.env if record.is_same_test(latest[record.env]) else f"{record.env}, before it changed"
            found.setdefault(f"eval/{name}", []).append((record.step, record.score))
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
    return list(dict.fromkeys(reversed(texts)))[:WARNINGS]


def usage(folder: RunFolder) -> dict[str, Any]:
    """The processor and the GPUs are the whole machine's."""
    resident, word, memory = 0, state.read(folder), psutil.virtual_memory()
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
    for row in history.steps(RunFolder(path)):
        row["reward/mean"] = history.training_reward(row)
        for key in SFT_KEYS if history.is_sft_step(row) else KEYS:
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
    return [event.text for event in decode_events(lines) if event.kind in WARNING_KINDS and event.subject != "baseline"]
