"""Finds a run's best checkpoint: that with the highest eval reward, or in SFT the lowest validation loss."""

from collections import defaultdict
from statistics import fmean

from rl_core import eval_rows, files, fingerprints
from rl_core.config import Config
from rl_core.run_folder import RunFolder


def best_step(folder: RunFolder, config: Config) -> int | None:
    """If the examples or an environment changed during the run, only the evals since then count."""
    return next(reversed(best_steps(folder, config)), None)


def best_steps(folder: RunFolder, config: Config) -> list[int | None]:
    """The best checkpoint by each test that the run has had, the latest test last. Of equals, the first is best."""
    held = files.by_step(folder.checkpoints)
    if config.is_sft:
        changed = fingerprints.last_change(folder, "sft", "eval")
        rows = [row for row in files.read_rows(folder.metrics) if row["step"] in held]
        losses = {row["step"]: row["val/loss"] for row in rows if row["val/loss"] is not None}
        parts = [step for step in losses if step <= changed], [step for step in losses if step > changed]
        return [min(steps, key=losses.__getitem__, default=None) for steps in parts]

    by_step: dict[int, dict[str, eval_rows.Row]] = defaultdict(dict)
    for row in eval_rows.read_evals(folder):
        if row["step"] in held:
            by_step[row["step"]][row["env"]] = row
    envs = {env.label for env in config.eval_envs}
    if by_step and not (envs and any(envs <= own.keys() for own in by_step.values())):
        envs = set(by_step[max(by_step)])  # a resume has changed the evals, or they are the default ones
    tests: dict[tuple[str | None, ...], dict[int, float]] = {}
    for step, own in sorted(by_step.items()):
        if envs <= own.keys():
            rows = [own[env] for env in sorted(envs)]
            test = tuple(row.get("fingerprint") for row in rows)
            rewards = tests.pop(test, {})
            tests[test] = rewards  # anew, so that the latest test is the last
            if not any(map(eval_rows.flaw, rows)):
                rewards[step] = fmean(row["reward"] for row in rows)
    return [max(rewards, key=rewards.__getitem__, default=None) for rewards in tests.values()]
