"""One Weights & Biases run, with each step's metrics and now and then a table of completions."""

from orchestrator.verdict import Report
from rl_core.config import Config, Wandb
from rl_core.errors import InputError
from rl_core.messages import Batch, ChatMessage, Metrics
from rl_core.run_folder import RunFolder

SAMPLE_INTERVAL = 10  # steps
SAMPLE_GROUPS = 2
COLUMNS = ["step", "env", "example_id", "prompt", "completion", "reward", "advantage"]


class Tracker:
    def __init__(self, settings: Wandb, config: Config, folder: RunFolder) -> None:
        import wandb

        self._wandb = wandb
        try:
            self._run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                name=settings.name or config.name or folder.path.name,
                dir=folder.logs,
                config=config.model_dump(exclude_none=True),
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise InputError(
                f"[wandb]: {error}\nSet WANDB_API_KEY (env_file can hold it), or WANDB_MODE=offline, or remove [wandb]."
            ) from error
        self._run.define_metric("*", step_metric="step")  # an eval ends some steps after the one it belongs to
        self.location: str = self._run.dir.removesuffix("/files") if self._run.offline else self._run.url

    def log(self, batch: Batch, metrics: Metrics) -> None:
        row: dict[str, object] = {key: value for key, value in metrics.items() if value is not None}
        if batch.step == 1 or batch.step % SAMPLE_INTERVAL == 0:
            data = [
                [
                    batch.step,
                    group.env,
                    group.example_id,
                    _text(it.prompt),
                    _text(it.completion),
                    it.reward,
                    it.advantage,
                ]
                for group in batch.groups[:SAMPLE_GROUPS]
                for it in group.rollouts
            ]
            row["samples"] = self._wandb.Table(columns=COLUMNS, data=data)
        self._run.log(row)

    def log_eval(self, step: int, report: Report) -> None:
        figures = {"reward": report.reward, "truncated": report.truncated, "errors": report.errors}
        figures |= {f"pass@{k}": share for k, share in report.pass_at.items()}
        self._run.log(
            {"step": step} | {f"eval/{report.env}/{key}": it for key, it in figures.items() if it is not None}
        )

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _text(messages: list[ChatMessage]) -> str:
    return "\n".join(f"{message['role']}: {message.get('content', '')}" for message in messages)
