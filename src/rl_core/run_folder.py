"""Where a run keeps things, and who may write there."""

import json
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from rl_core.config import Config
from rl_core.errors import InputError

FORMAT = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.stamp = self.path / "run.json"
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"
        self.evals = self.path / "evals.jsonl"
        self.eval_rollouts = self.path / "evals"
        self.rollouts = self.path / "rollouts"
        self.tokens = self.path / "tokens"
        self.weights = self.path / "weights"
        self.sources = self.path / "sources"
        self.final = self.path / "final"
        self.logs = self.path / "logs"
        self.events = self.logs / "events.jsonl"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def save_source(self, kind: str, first_step: int, text: str) -> None:
        self.sources.mkdir(exist_ok=True)
        (self.sources / f"{kind}-step_{first_step}.py").write_text(text, encoding="utf-8")

    def source_at(self, kind: str, step: int) -> Path:
        """The copy of the loss's or the advantage's file that was in use at that step."""
        saved = (self.sources / f"{kind}-step_{first}.py" for first in range(step, 0, -1))
        if not (path := next(filter(Path.exists, saved), None)):
            raise InputError(f"{self.sources} holds no {kind} for step {step}.")
        return path

    def check_free(self) -> None:
        """Only a new folder, an empty one, or a run that ended before its first batch may be trained into."""
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return
        if not self.stamp.exists():
            raise InputError(f"output_dir {self.path} already holds other files. Choose a new --output-dir.")
        evaluated = any(self.eval_rollouts.glob("*-eval-step_*"))  # a baseline alone is not worth keeping
        if self.metrics.exists() or self.final.exists() or any(self.rollouts.glob("*")) or evaluated:
            raise InputError(f"output_dir {self.path} already holds a run. Choose a new --output-dir.")


@contextmanager
def claim(config: Config) -> Iterator[RunFolder]:
    """Lays out the run's folder, and keeps other launches out of it while the block lasts."""
    try:
        folder = RunFolder(Path(config.output_dir).expanduser().absolute() if config.output_dir else new_folder(config))
        folder.check_free()
        folder.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.path / ".lock")
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"output_dir {folder.path} is in use by a live run. Choose a new --output-dir.") from None
    except OSError as error:
        raise InputError(f"cannot write to {error.filename}: {error.strerror}. Choose another --output-dir.") from None
    try:
        folder.stamp.write_text(json.dumps({"format": FORMAT}) + "\n")
        # Without output_dir, running the saved config again makes a new folder.
        folder.config.write_text(config.model_copy(update={"output_dir": None}).to_toml(), encoding="utf-8")
        shutil.rmtree(folder.weights, ignore_errors=True)  # of a start that failed
        folder.evals.unlink(missing_ok=True)
        for inner in (folder.logs, folder.rollouts, folder.tokens, folder.weights):
            inner.mkdir(exist_ok=True)
        yield folder
    finally:
        lock.release()


def new_folder(config: Config, prefix: str = "") -> Path:
    label = re.sub(r"[^\w.]+", "-", config.name or Path(config.env[0].label).stem).strip("-.")[:60] or "run"
    first = Path("outputs", f"{prefix}{label}-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
    path = first
    for attempt in count(2):
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            path = first.with_name(f"{first.name}-{attempt}")
    return path
