"""Tells the page how a run is going: its curves, its verdict and warnings, and what it uses of the machine."""

import math
import subprocess
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from orchestrator.metrics.advice import ADVICE
from rl_core import files
from rl_core.events import WARNING_KINDS, decode_events
from rl_core.run import history, state
from rl_core.run.folder import RunFolder

MAX_POINTS = 500  # of a curve
MAX_WARNINGS = 20
MOSTLY_CUT_OFF = 0.5  # as a share of the rollouts
SPEED_SECONDS = 10  # a step whose batch was ready takes no time, so a rate is taken over at least these
RL_KEYS = ("reward/mean", "entropy", "mismatch_kl", "length/mean", "groups/flat", "rollouts/errors")
SFT_KEYS = ("loss", "val/loss", "entropy", "grad_norm", "speed/trained")
VERDICTS = {
    "learnable": "RL can learn this task: the rollouts of an example differ in reward.",
    "too_hard": "The task is too hard for this model: almost no rollout earns a reward.",
    "too_easy": "The model already solves this task, so there is little to learn.",
    "no_signal": "The rollouts of an example all score alike, so there is nothing to learn from.",
    "broken": "Every rollout fails, or most get no reply.",
}

Point = tuple[int, float]  # a step and a value
Curves = dict[str, list[Point]]
FileStamp = tuple[int, int]  # a size and a time. As an argument of a cached function, it renews the result


def curves(folder: RunFolder) -> Curves:
    """Returns the curves of the metrics and of the evals, by name."""
    by_name = dict(_metric_curves(folder.path, _stamp(folder.metrics)))
    records = history.evals(folder)
    latest_by_env = {record.env: record for record in records}
    for record in records:
        if record.score is None:
            continue
        name = f"eval/{record.env}"
        if record.held_out is False:
            name += ", on training examples"
        if not record.is_same_test(latest_by_env[record.env]):
            name += ", before it changed"
        by_name.setdefault(name, []).append((record.step, record.score))
    return by_name


def plain_verdict(report: dict[str, Any]) -> dict[str, Any]:
    """Puts an eval's report into sentences for someone who is new to RL."""
    is_mostly_cut_off = report.get("truncated", 0) > MOSTLY_CUT_OFF
    is_good = report["verdict"] == "learnable" and not report["errors"] and not is_mostly_cut_off
    sentences = [VERDICTS.get(report["verdict"]), report["placing"]]
    if is_mostly_cut_off:
        sentences.append(f"{report['truncated']:.0%} of the rollouts were cut off.")
    example = ""
    if not is_good:
        sentences.append(report.get("advice") or ADVICE.get(report["cause"]))  # older baselines hold no advice
        example = report["example"]
    text = " ".join(sentence for sentence in sentences if sentence)
    return {"env": report["env"], "good": is_good, "text": text, "example": report["error"] or example}


def verdicts(folder: RunFolder) -> list[dict[str, Any]]:
    """Returns each environment's latest verdict from before training."""
    latest_by_env = {report["env"]: report for report in files.read_rows(folder.baselines) if report["verdict"]}
    return [plain_verdict(report) for report in latest_by_env.values()]


def warnings(folder: RunFolder) -> list[str]:
    """Returns the run's latest warnings, newest first and each only once."""
    texts = []
    for path in folder.logs.glob("events*.jsonl"):
        texts += _warnings_in(path, _stamp(path))
    return list(dict.fromkeys(reversed(texts)))[:MAX_WARNINGS]


def usage(folder: RunFolder) -> dict[str, Any]:
    """Returns the memory that the run uses. The load of the processor and of the GPUs is the whole machine's."""
    return {
        "cpu": psutil.cpu_percent(interval=0.2),
        "memory": _resident_bytes(folder),
        "machine_memory": psutil.virtual_memory().total,
        "gpus": _gpu_loads(),
    }


def _resident_bytes(folder: RunFolder) -> int:
    stored = state.read(folder)
    if not (stored and stored.pid):
        return 0
    total = 0
    with suppress(psutil.Error):  # a process may end meanwhile
        for process in psutil.Process(stored.pid).children(recursive=True):
            total += process.memory_info().rss
    return total


def _gpu_loads() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=index,utilization.gpu,memory.used,memory.total", "--format=csv,noheader"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, check=True, timeout=5).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return ["GPU {}: {} busy, {} of {}".format(*line.split(", ")) for line in output.splitlines()]


def _stamp(path: Path) -> FileStamp:
    if not path.exists():
        return 0, 0
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


@lru_cache(maxsize=32)
def _metric_curves(run: Path, stamp: FileStamp) -> Curves:
    by_key: Curves = defaultdict(list)
    by_env: Curves = defaultdict(list)
    rows = list(history.steps(RunFolder(run)))
    for row in rows:
        step = row["step"]
        for key in SFT_KEYS if history.is_sft_step(row) else RL_KEYS:
            if row.get(key) is not None:
                by_key[key].append((step, row[key]))
        if row.get("reward/unfiltered") is not None:
            by_key["reward/mean with the skipped examples"].append((step, row["reward/unfiltered"]))
        for key, value in row.items():
            if key.startswith("env/") and key.endswith("/reward") and "/parts/" not in key and value is not None:
                by_env[f"reward/{key.removeprefix('env/').removesuffix('/reward')} alone"].append((step, value))
    by_key["speed/sampled"] = _sampling_speeds(rows)
    if len(by_env) > 1:
        by_key |= by_env
    if not any(errors for _, errors in by_key["rollouts/errors"]):
        del by_key["rollouts/errors"]
    return {key: _downsample(points) for key, points in by_key.items() if points}


def _sampling_speeds(rows: list[history.StepRow]) -> list[Point]:
    rows = [row for row in rows if row.get("tokens/sampled") is not None]
    tokens = [0, *accumulate(row["tokens/sampled"] for row in rows)]
    seconds = [0, *accumulate(row["time/step"] for row in rows)]
    points = []
    for end, row in enumerate(rows, 1):
        start = max(bisect_right(seconds, seconds[end] - SPEED_SECONDS) - 1, 0)
        points.append((row["step"], (tokens[end] - tokens[start]) / (seconds[end] - seconds[start])))
    return points


def _downsample(points: list[Point]) -> list[Point]:
    """Averages neighbouring points, so that at most MAX_POINTS remain."""
    window_size = math.ceil(len(points) / MAX_POINTS)
    averaged = []
    for start in range(0, len(points), window_size):
        steps, values = zip(*points[start : start + window_size], strict=True)
        averaged.append((steps[-1], fmean(values)))
    return averaged


@lru_cache(maxsize=32)
def _warnings_in(events_file: Path, stamp: FileStamp) -> list[str]:
    *lines, _unfinished = events_file.read_bytes().split(b"\n")
    lines = [line for line in lines if b'"kind":"status"' not in line]  # most lines are, and need not be decoded
    return [event.text for event in decode_events(lines) if event.kind in WARNING_KINDS and event.subject != "baseline"]
