"""This module logs a run to Weights & Biases: each step's metrics, and now and then a table of completions.

Training never waits for it. W&B cannot forget a step, so one that is trained again is not sent again.
"""

import os
import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import msgspec

from orchestrator.metrics.verdict import EvalReport
from rl_core import files
from rl_core.config import Config, Wandb
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.messages import ChatMessage, Group, Metrics
from rl_core.run.folder import RunFolder
from rl_core.secrets import redact

SAMPLE_INTERVAL = 10  # steps
SAMPLE_GROUPS = 2
SAMPLE_COLUMNS = ["step", "env", "example_id", "prompt", "completion", "reward", "advantage"]
START_SECONDS = 30
FINISH_SECONDS = 30
MAX_UNSENT_ROWS = 1000


class WandbState(msgspec.Struct):
    """The contents of `wandb.json`, with which a resumed run continues the same W&B run."""

    id: str
    last_steps: dict[str, int] = {}  # that were sent, by series: "train", and one for each eval


class WandbLogger:
    """Sends rows to one W&B run from a thread of its own. Leaving its `with` block finishes that run."""

    def __init__(self, settings: Wandb, config: Config, folder: RunFolder, reporter: Reporter) -> None:
        import wandb

        self._wandb = wandb
        self._state_file = folder.tracking
        self._reporter = reporter
        stored = next(files.read_rows(self._state_file), {"id": secrets.token_hex(8)})
        self._state = msgspec.convert(stored, WandbState)
        self._save_state()

        self._run = self._start_run(settings, config, folder)
        self._run.define_metric("*", step_metric="step")  # an eval ends some steps after the one it belongs to
        self.location: str = self._run.dir.removesuffix("/files") if self._run.offline else self._run.url
        self._jobs: queue.Queue[Callable[[], None]] = queue.Queue()
        threading.Thread(target=self._run_jobs, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        finished = threading.Event()
        self._jobs.put(partial(self._run.finish, exit_code=0 if error_type is None else 1))
        self._jobs.put(finished.set)
        self._reporter.status("waiting for W&B")
        if not finished.wait(FINISH_SECONDS):
            self._reporter.write("caveat", f"W&B is behind. To send the rest: wandb sync {self._run.dir}/..")

    def log_step(self, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
        has_samples = step == 1 or step % SAMPLE_INTERVAL == 0
        samples = _sample_rows(step, groups[:SAMPLE_GROUPS]) if has_samples else []
        self._enqueue("train", step, metrics, samples)

    def log_eval(self, step: int, report: EvalReport) -> None:
        figures: Metrics
        if report.is_flawed:  # a point on the reward's curve would be a claim
            figures = {"errors": report.errors, "missing": report.missing}
        else:
            figures = {"reward": report.reward, "truncated": report.truncated, "errors": report.errors}
            figures |= {f"pass@{k}": share for k, share in report.pass_at.items()}
        series = f"eval/{report.env}"
        self._enqueue(series, step, {f"{series}/{name}": value for name, value in figures.items()}, samples=[])

    def _start_run(self, settings: Wandb, config: Config, folder: RunFolder) -> Any:
        """Starts or resumes the W&B run. If W&B cannot be reached, the run is an offline one."""
        wandb = self._wandb
        timeout = float(os.getenv("WANDB_INIT_TIMEOUT", START_SECONDS))
        start = partial(
            wandb.init,
            id=self._state.id,
            project=settings.project,
            entity=settings.entity,
            name=settings.name or config.name or folder.path.name,
            dir=folder.logs,
            config=redact(config.model_dump(exclude_none=True)),
            settings=wandb.Settings(console="off", init_timeout=timeout),
        )
        try:
            return start(resume="allow")
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise InputError(
                f"[wandb]: {error}\nSet WANDB_API_KEY (env_file can hold it), or WANDB_MODE=offline, or remove [wandb]."
            ) from error
        except Exception as error:
            wandb.teardown()
            run = start(mode="offline")
            self._reporter.write("caveat", f"W&B failed, so it logs offline. Upload that with `wandb sync`. {error}")
            return run

    def _enqueue(self, series: str, step: int, metrics: Metrics, samples: list[list[Any]]) -> None:
        is_new = step > self._state.last_steps.get(series, -1)
        if is_new and self._jobs.qsize() < MAX_UNSENT_ROWS:
            self._jobs.put(partial(self._send, series, step, metrics, samples))

    def _send(self, series: str, step: int, metrics: Metrics, samples: list[list[Any]]) -> None:
        row: dict[str, object] = {"step": step}
        row |= {name: value for name, value in metrics.items() if value is not None}
        if samples:
            row["samples"] = self._wandb.Table(columns=SAMPLE_COLUMNS, data=samples)
        self._state.last_steps[series] = step
        self._save_state()
        self._run.log(row)

    def _run_jobs(self) -> None:
        while True:
            job = self._jobs.get()
            try:
                job()
            except Exception as error:
                self._reporter.warn(f"W&B failed, and training goes on: {error!r}", "W&B")

    def _save_state(self) -> None:
        files.replace_file(self._state_file, msgspec.json.encode(self._state))


def _sample_rows(step: int, groups: Sequence[Group]) -> list[list[Any]]:
    """Returns a row of SAMPLE_COLUMNS for each rollout."""
    rows = []
    for group in groups:
        for rollout in group.rollouts:
            prompt = _as_text(rollout.prompt)
            completion = _as_text(rollout.completion)
            rows.append([step, group.env, group.example_id, prompt, completion, rollout.reward, rollout.advantage])
    return rows


def _as_text(messages: list[ChatMessage]) -> str:
    return "\n".join(f"{message['role']}: {message.get('content', '')}" for message in messages)
