"""This module starts the health monitor from what the run folder holds: the baseline, and any steps before a resume."""

from collections.abc import Collection, Sequence
from pathlib import Path

from orchestrator.envs.client import EnvClient
from orchestrator.metrics.env_facts import EnvFacts
from orchestrator.metrics.health.env_history import EnvHistory
from orchestrator.metrics.health.monitor import HealthMonitor, flat_step_limit
from orchestrator.metrics.rollout_files import read_groups
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.messages import Group
from rl_core.run import fingerprints
from rl_core.run.folder import RunFolder
from rl_core.run.history import StepRow, steps


def start_monitor(
    config: Config,
    environments: Sequence[EnvClient],
    folder: RunFolder,
    reporter: Reporter,
    without_reward: Collection[str],
) -> HealthMonitor:
    rows = list(steps(folder))
    histories = [EnvHistory(env.label, EnvFacts.of(env), env.loaded.result().reward_range) for env in environments]
    for history in histories:
        recall_history(history, rows, folder, config.groups_per_batch)
    limit = flat_step_limit(config.max_flat_steps, config.groups_per_batch)
    monitor = HealthMonitor(limit, histories, reporter, without_reward)
    for row in rows:
        monitor.recall_step(row)
    return monitor


def recall_history(history: EnvHistory, rows: list[StepRow], folder: RunFolder, groups_per_batch: int) -> None:
    """Leaves out what came before a change of the examples or the source, lest a harder task pass for a collapse."""
    changed_after = max(fingerprints.last_change(folder, history.label, key) for key in ("train", "source"))
    if not changed_after:
        for path in folder.eval_rollouts.glob("*-train-step_0.jsonl"):
            baseline = _groups_in(path, history)
            if baseline:
                history.add_baseline(baseline)
    for row in rows:
        if row["step"] > changed_after and row.get(f"env/{history.label}/share"):
            history.recall_step(row, groups_per_batch)
            if not history.has_whole_start:
                history.add_to_start(_groups_in(folder.rollouts / f"step_{row['step']}.jsonl", history))


def _groups_in(path: Path, history: EnvHistory) -> list[Group]:
    groups = read_groups(path, history.label, (history.lowest_reward, history.highest_reward))
    return [group.first_round for group in groups]
