"""Refuses to compare runs whose scores may differ for another reason than their models."""

from itertools import combinations
from typing import Any

from rl.compare.runs import FinishedRun
from rl_core.errors import InputError
from rl_core.run import fingerprints

RESCORE = "Score the runs in one way: rl eval ENV -m RUN -m RUN"


def check_comparable(runs: list[FinishedRun], env: str) -> None:
    """Raises InputError if an eval is flawed, if the tests differ, or if something changed that no setting shows."""
    for run in runs:
        if flaw := run.last_eval(env).flaw:
            raise InputError(
                f'the last eval of "{env}" in {run.folder.path} cannot be compared, since {flaw}. {RESCORE}'
            )
    _check_same_decoding(runs, env)
    for one, other in combinations(runs, 2):
        if change := _hidden_change(one, other, env):
            raise InputError(
                f"{one.folder.path} and {other.folder.path} had {change}, so they cannot be compared. {RESCORE}"
            )


def _check_same_decoding(runs: list[FinishedRun], env: str) -> None:
    """Refuses a mix of greedy and sampled evals. Greedy decoding can score higher, and pass for a better model."""
    greedy, sampled = [], []
    for run in runs:
        if "eval.sampling.temperature" in run.settings:  # then the user chose it
            continue
        sampling = run.last_eval(env).sampling or {}
        if sampling.get("temperature") == 0:
            greedy.append(run)
        else:
            sampled.append(run)
    if greedy and sampled:
        raise InputError(
            f"{greedy[-1].folder.path} was evaluated greedily, and {sampled[-1].folder.path} by sampling. {RESCORE}"
        )


def _hidden_change(one: FinishedRun, other: FinishedRun, env: str) -> str:
    """Names what differs between two runs that must not, or returns ""."""
    same_seed = one.seed == other.seed  # an environment may draw its examples from the seed
    code, examples = _eval_hashes(one, env)
    other_code, other_examples = _eval_hashes(other, env)
    if code != other_code:
        return f'other versions of the environment "{env}"'
    if same_seed and examples != other_examples:
        return f'other eval examples in "{env}"'

    settings, other_settings = _env_settings(one), _env_settings(other)
    reward_keys = [key for key in settings | other_settings if ".rewards" in key]
    rewards_differ = any(settings.get(key) != other_settings.get(key) for key in reward_keys)
    if rewards_differ and not _has_separate_eval_envs(one):
        return "other rewards"
    if same_seed and settings == other_settings:  # noqa: SIM102 (the inner test reads files)
        if fingerprints.latest(one.folder) != fingerprints.latest(other.folder):
            return "the same settings, but other data or another environment to train on"
    return ""


def _eval_hashes(run: FinishedRun, env: str) -> tuple[str, str]:
    """Returns the parts of the last eval's fingerprint that stand for the environment and for the examples."""
    code, _, rest = (run.last_eval(env).fingerprint or "").partition("-")
    examples, _, _ = rest.partition("-")
    return code, examples


def _env_settings(run: FinishedRun) -> dict[str, Any]:
    return {key: value for key, value in run.settings.items() if key.startswith("env")}


def _has_separate_eval_envs(run: FinishedRun) -> bool:
    return any(key.startswith("eval.env") and value for key, value in run.settings.items())
