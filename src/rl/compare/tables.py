"""Fills the three tables of a comparison: the whole curve, the last eval, and the tokens to reach a reward."""

from rl.compare.reach import Reach
from rl.compare.report import ArmResult
from rl.statistics import Difference

BY_SEED_WIDTH = 30  # a longer list gives way to its range
Table = list[list[str]]  # a header, and a row for each arm. The column of the arms' names is added later


def curve_table(results: list[ArmResult]) -> Table:
    header = ["mean", "the first's", "over tokens", "minus the first (95%)", "verdict"]
    table = [header, ["", "", "", "", "baseline"]]
    for result in results[1:]:
        means = result.whole_curve
        if not means:
            table.append(["", "", "", "", "no overlap" if result.difference else "not paired"])
            continue
        start, end = map(_count, means.tokens)
        rewards = [f"{means.reward:.3f}", f"{means.baseline_reward:.3f}"]
        table.append([*rewards, f"{start} to {end}", *_difference_cells(means.difference)])
    return table


def last_eval_table(results: list[ArmResult]) -> Table:
    table = [["reward", "by seed", "tokens", "minus the first (95%)", "verdict"]]
    for result in results:
        rewards = result.seeds.values()
        by_seed = _by_seed([f"{reward:.3f}" for reward in rewards], f"{min(rewards):.3f} to {max(rewards):.3f}")
        verdict = ["", "baseline"] if result is results[0] else _difference_cells(result.difference)
        table.append([f"{result.reward:.3f}", by_seed, _count(result.mean_tokens), *verdict])
    return table


def reach_table(results: list[ArmResult]) -> Table:
    """Returns no rows if there is no reward to reach."""
    table = [["median", "of the first's", "reached", "by seed", "plausible range"]]
    baseline = results[0].reach
    for result in results:
        reach = result.reach
        if not reach or not baseline:
            return []
        earliest = _count(reach.earliest)
        row = [
            "not reached" if reach.tokens is None else _count(reach.tokens),
            _token_ratio(reach, baseline),
            f"{reach.reached} of {len(reach.seeds)}",
            _crossings_by_seed(reach, result.tokens),
            f"{earliest} or more" if reach.latest is None else f"{earliest} to {_count(reach.latest)}",
        ]
        table.append(row)
    return table


def _difference_cells(gap: Difference | None) -> list[str]:
    if not gap:
        return ["", "not paired"]
    low, high = gap.interval
    return [f"{gap.mean:+.3f} ({low:+.3f} to {high:+.3f})", gap.verdict]


def _token_ratio(reach: Reach, baseline: Reach) -> str:
    if reach is baseline or reach.tokens is None or not baseline.tokens:
        return ""
    return f"{reach.tokens / baseline.tokens:.2f}x"


def _crossings_by_seed(reach: Reach, totals: dict[int, int]) -> str:
    """Lists each seed's tokens. A seed that never reaches the target shows that it needs more than it had."""
    cells, reached, missed = [], [], []
    for seed, crossing in reach.seeds.items():
        if crossing.tokens is None:
            cells.append(f">{_count(totals[seed])}")
            missed.append(totals[seed])
        else:
            cells.append(_count(crossing.tokens))
            reached.append(crossing.tokens)
    fastest = _count(min(reached)) if reached else f">{_count(min(missed))}"
    slowest = f">{_count(max(missed))}" if missed else _count(max(reached))
    return _by_seed(cells, f"{fastest} to {slowest}")


def _by_seed(cells: list[str], their_range: str) -> str:
    listed = " ".join(cells)
    return listed if len(listed) <= BY_SEED_WIDTH else their_range


def _count(tokens: float) -> str:
    """Rounds to three digits, as in 12.3k."""
    rounded = float(f"{tokens:.3g}")
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:.0f}"
