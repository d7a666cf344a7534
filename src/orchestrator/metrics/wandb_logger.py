"""One Weights & Biases run, with each step's metrics and now and then a table of completions.

Training never waits for it. W&B cannot forget a step, so one that is trained again is not sent again.
"""

import os
import queue
import secrets
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

import msgspec

from orchestrator.metrics.verdict import EvalReport
from rl_core import files
from rl_core.config import Config, Wandb
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Batch, ChatMessage, Metrics
from rl_core.run.folder import RunFolder
from rl_core.secrets import redact

SAMPLE_INTERVAL = 10  # steps
SAMPLE_GROUPS = 2
COLUMNS = ["step", "env", "example_id", "prompt", "completion", "reward", "advantage"]
START_SECONDS, FINISH_SECONDS = 30, 30
MAX_UNSENT = 1000  # rows


class Sent(msgspec.Struct):
    id: str
    last_steps: dict[str, int] = {}  # of "train", and of each eval


class WandbLogger:
    def __init__(self, settings: Wandb, config: Config, folder: RunFolder, reporter: Reporter) -> None:
        import wandb

        self._wandb, self._file, self._reporter = wandb, folder.tracking, reporter
        self._sent = msgspec.convert(next(files.read_rows(self._file), {"id": secrets.token_hex(8)}), Sent)
        self._remember()
        start = partial(
            wandb.init,
            id=self._sent.id,
            project=settings.project,
            entity=settings.entity,
            name=settings.name or config.name or folder.path.name,
            dir=folder.logs,
            config=redact(config.model_dump(exclude_none=True)),
            settings=wandb.Settings(console="off", init_timeout=float(os.getenv("WANDB_INIT_TIMEOUT", START_SECONDS))),
        )
        try:
            self._run = start(resume="allow")
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise InputError(
                f"[wandb]: {error}\nSet WANDB_API_KEY (env_file can hold it), or WANDB_MODE=offline, or remove [wandb]."
            ) from error
        except Exception as error:
            wandb.teardown()
            self._run = start(mode="offline")
            reporter.write("caveat", f"W&B failed, so it logs offline. Upload that with `wandb sync`. {error}")
        self._run.define_metric("*", step_metric="step")  # an eval ends some steps after the one it belongs to
        self.location: str = self._run.dir.removesuffix("/files") if self._run.offline else self._run.url
        self._jobs: queue.Queue[Callable[[], None]] = queue.Queue()
        threading.Thread(target=self._work, daemon=True).start()

    @classmethod
    def started(cls, config: Config, launch: Launch, reporter: Reporter, stack: AsyncExitStack) -> Self | None:
        """None without [wandb]. It finishes with the stack."""
        if not config.wandb or launch.dry_run:
            return None
        tracker = cls(config.wandb, config, launch.folder, reporter)
        stack.push(lambda kind, *_: tracker.finish(failed=kind is not None))
        reporter.stage(f"logging to W&B: {tracker.location}")
        return tracker

    def log(self, batch: Batch, metrics: Metrics) -> None:
        samples = [
            [batch.step, group.env, group.example_id, _text(it.prompt), _text(it.completion), it.reward, it.advantage]
            for group in batch.groups[:SAMPLE_GROUPS]
            for it in group.rollouts
            if batch.step == 1 or batch.step % SAMPLE_INTERVAL == 0
        ]
        self._send("train", batch.step, metrics, samples)

    def log_eval(self, step: int, report: EvalReport) -> None:
        figures = {"reward": report.reward, "truncated": report.truncated, "errors": report.errors}
        figures |= {f"pass@{k}": share for k, share in report.pass_at.items()}
        if report.missing or report.verdict == "broken":  # a point on a curve would be a claim
            figures = {"errors": report.errors, "missing": report.missing}
        self._send(f"eval/{report.env}", step, {f"eval/{report.env}/{key}": it for key, it in figures.items()}, [])

    def finish(self, failed: bool) -> None:
        done = threading.Event()
        self._jobs.put(partial(self._run.finish, exit_code=int(failed)))
        self._jobs.put(done.set)
        self._reporter.status("waiting for W&B")
        if not done.wait(FINISH_SECONDS):
            self._reporter.write("caveat", f"W&B is behind. To send the rest: wandb sync {self._run.dir}/..")

    def _send(self, series: str, step: int, figures: Metrics, samples: list[list[Any]]) -> None:
        def job() -> None:
            row: dict[str, object] = {"step": step} | {key: it for key, it in figures.items() if it is not None}
            if samples:
                row["samples"] = self._wandb.Table(columns=COLUMNS, data=samples)
            self._sent.last_steps[series] = step
            self._remember()
            self._run.log(row)

        if step > self._sent.last_steps.get(series, -1) and self._jobs.qsize() < MAX_UNSENT:
            self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except Exception as error:
                self._reporter.warn(f"W&B failed, and training goes on: {error!r}", "W&B")

    def _remember(self) -> None:
        files.replace_file(self._file, msgspec.json.encode(self._sent))


def _text(messages: list[ChatMessage]) -> str:
    return "\n".join(f"{message['role']}: {message.get('content', '')}" for message in messages)
