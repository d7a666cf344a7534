"""Runs the page's smoke tests. A result belongs to all that it tested, and is not shown for anything else."""

import hashlib
import threading
from statistics import fmean
from typing import Any

import msgspec

from rl.jobs import home
from rl.jobs.dry_run import DryRun
from rl.ui.progress import MOSTLY_CUT_OFF, plain_verdict, warnings
from rl.ui.rollouts import Row, without_tokens
from rl.ui.setups import Setup
from rl_core.run import history

SHOWN_ROLLOUTS = 6


class SmokeTests:
    """Holds the latest test. Starting another cancels it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fingerprint = ""
        self._trial: DryRun | None = None
        self._result: dict[str, Any] | None = None

    def start(self, setup: Setup) -> None:
        config = setup.config()
        with self._lock:
            self._forget()
            self._fingerprint = _fingerprint(setup)
            self._trial = DryRun(config, setup.write_bundle, waits=True)

    def cancel(self) -> None:
        with self._lock:
            self._forget()

    def state_of(self, setup: Setup) -> dict[str, Any]:
        with self._lock:
            if self._trial and not self._trial.is_running:
                self._result = _summarise(self._trial)
                self._trial.close()
                self._trial = None
            if _fingerprint(setup) != self._fingerprint:
                return {}
            return {"waiting_for": self._trial.waiting_for()} if self._trial else {"result": self._result}

    def _forget(self) -> None:
        if self._trial:
            self._trial.close()
        self._fingerprint, self._trial, self._result = "", None, None


def _fingerprint(setup: Setup) -> str:
    """An upload's id is a hash of its contents. A local model or environment is judged by its files' times."""
    stamps = []
    for path in setup.local_paths().values():
        folder = path if path.is_dir() else path.parent
        neighbours = folder.iterdir() if path.is_dir() else folder.glob("*.py")
        stamps += sorted((str(file), file.stat().st_mtime_ns) for file in neighbours if file.is_file())
    return hashlib.sha256(msgspec.json.encode([setup, home.read_secrets(), stamps], order="sorted")).hexdigest()


def _summarise(trial: DryRun) -> dict[str, Any]:
    result = trial.result()
    records = [record for record in history.all_evals(trial.folder) if record.split == "train"]
    rollouts = [without_tokens(row) for record in records for row in history.eval_rollouts(trial.folder, record)]
    # Those that call a tool come first, and taking every second rollout spreads the rest over the groups.
    shown = sorted(rollouts[::2] + rollouts[1::2], key=lambda rollout: not _calls_a_tool(rollout))[:SHOWN_ROLLOUTS]
    return {
        "error": result["error"],
        "verdicts": [plain_verdict(report) for report in result["reports"] if report["split"] == "train"],
        "warnings": warnings(trial.folder),
        "tool_use": _describe_tool_use(rollouts),
        "rollouts": shown,
    }


def _calls_a_tool(rollout: Row) -> bool:
    return any(message.get("tool_calls") for message in rollout["completion"])


def _describe_tool_use(rollouts: list[Row]) -> dict[str, Any] | None:
    offered = [rollout for rollout in rollouts if rollout["tools"]]
    if not offered:
        return None
    if calling := sum(map(_calls_a_tool, offered)):
        return {"good": True, "text": f"{calling} of {len(offered)} rollouts called a tool."}
    cut_off = fmean(rollout["truncated"] for rollout in offered)
    if cut_off > MOSTLY_CUT_OFF:
        cause = f"{cut_off:.0%} were cut off, perhaps before a call was complete. Allow more tokens a reply, or try"
    else:
        cause = "Small models seldom do. Try"
    return {"good": False, "text": f"No rollout called a tool. {cause} a model that was trained to use tools."}
