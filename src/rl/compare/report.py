"""Sets the arms side by side, as the data that --json prints and that the text and the plot are made from."""

from dataclasses import dataclass
from statistics import fmean

from rl.compare.curves import (
    CurveMeans,
    Curves,
    Fall,
    compare_curves,
    find_falls,
    first_scores,
    last_scores,
    mean_reward,
)
from rl.compare.fairness import check_comparable
from rl.compare.reach import Reach, Target, choose_target, tokens_to_reach
from rl.compare.runs import Arms, all_runs_of
from rl.statistics import Difference, difference
from rl_core.errors import InputError


@dataclass
class CurvePoint:
    step: int
    tokens: int
    reward: float


@dataclass
class ArmResult:
    """One arm's evals on one environment. The fields are the keys of --json. The baseline has no differences."""

    arm: str
    reward: float  # in the last eval, as the mean over the seeds
    seeds: dict[int, float]  # that reward by seed
    difference: Difference | None  # from the baseline in the last eval, if the two can be paired
    steps: dict[int, int]  # the step of the last eval, by seed
    runs: list[str]
    tokens: dict[int, int]  # sampled until the last eval, by seed
    curves: dict[int, list[CurvePoint]]  # by seed
    evals_left_out: int  # of the curves
    start_difference: Difference | None  # at step 0, if all the runs have that eval
    whole_curve: CurveMeans | None  # if the curves overlap the baseline's
    falls: dict[int, Fall]  # for each seed that has one
    reach: Reach | None  # if there is a reward to reach

    @property
    def mean_tokens(self) -> float:
        return fmean(self.tokens.values())


Comparison = dict[str, list[ArmResult]]  # by environment


def summarise(arms: Arms, reward_to_reach: float | None = None) -> Comparison:
    """Returns each arm's result, for each environment that all the runs evaluated."""
    runs = all_runs_of(arms)
    envs = set.intersection(*(set(run.evals) for run in runs))
    if not envs:
        raise InputError("these runs have no evaluated environment in common.")
    comparison = {}
    for env in sorted(envs):
        check_comparable(runs, env)
        comparison[env] = _results_on(env, arms, reward_to_reach)
    return comparison


def _results_on(env: str, arms: Arms, reward_to_reach: float | None) -> list[ArmResult]:
    curves_by_arm = {name: {seed: run.curve(env) for seed, run in runs.items()} for name, runs in arms.items()}
    target = choose_target(curves_by_arm) if reward_to_reach is None else Target(reward_to_reach)

    results = []
    baseline: Curves = {}  # the first arm has nothing to be paired with
    for name, runs in arms.items():
        curves = curves_by_arm[name]
        result = ArmResult(
            arm=name,
            reward=mean_reward(last_scores(curves)),
            seeds={seed: curve[-1].reward for seed, curve in curves.items()},
            difference=difference(last_scores(curves), last_scores(baseline)),
            steps={seed: curve[-1].step for seed, curve in curves.items()},
            runs=[str(run.folder.path) for run in runs.values()],
            tokens={seed: curve[-1].tokens for seed, curve in curves.items()},
            curves=_curve_points(curves),
            evals_left_out=sum(len(run.evals[env]) - len(curves[seed]) for seed, run in runs.items()),
            start_difference=_start_difference(curves, baseline),
            whole_curve=compare_curves(curves, baseline),
            falls=find_falls(curves),
            reach=tokens_to_reach(curves, target) if target else None,
        )
        results.append(result)
        baseline = baseline or curves
    return results


def _curve_points(curves: Curves) -> dict[int, list[CurvePoint]]:
    return {
        seed: [CurvePoint(step=point.step, tokens=point.tokens, reward=point.reward) for point in curve]
        for seed, curve in curves.items()
    }


def _start_difference(curves: Curves, baseline: Curves) -> Difference | None:
    if any(curve[0].step > 0 for curve in [*curves.values(), *baseline.values()]):
        return None
    return difference(first_scores(curves), first_scores(baseline))
