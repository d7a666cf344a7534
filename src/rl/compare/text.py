"""Words a comparison for the terminal: for each environment, the tables and then a sentence about each arm."""

import textwrap

from rl.compare.reach import SHARE_OF_GAIN
from rl.compare.report import ArmResult, Comparison
from rl.compare.tables import Table, curve_table, last_eval_table, reach_table
from rl.printing import format_table

WIDTH = 120
SIMILAR_TOKENS = 1.25  # an arm that sampled more than this many times another's tokens had a larger budget
STARTS = {"better": "starts higher", "worse": "starts lower"}
ENDINGS = {"better": "ends higher", "worse": "ends lower", "within noise": "ends within noise"}


def format_comparison(comparison: Comparison) -> str:
    paragraphs = []
    for env, results in comparison.items():
        paragraphs += _paragraphs_on(_printable(env), results)
    paragraphs.append("\n".join(_notes(comparison)))
    return "\n\n".join(filter(None, paragraphs))


def _paragraphs_on(env: str, results: list[ArmResult]) -> list[str]:
    tables = [curve_table(results), last_eval_table(results), reach_table(results)]
    names = [_printable(result.arm) for result in results]
    paragraphs = []
    if any(len(line) > WIDTH for table in tables for line in _with_names(table, names).splitlines()):
        paragraphs.append("\n".join(_wrap(f"arm {number}: {name}") for number, name in enumerate(names, 1)))
        names = [f"arm {number}" for number in range(1, len(names) + 1)]

    titles = [
        f'Mean eval reward on "{env}" along the curve, over the sampled tokens that an arm shares with the first',
        f'Eval reward on "{env}", at {_describe_steps(results)}',
        _describe_target(results, names),
    ]
    for title, table in zip(titles, tables, strict=True):
        paragraphs += [_wrap(title), _with_names(table, names)]

    sentences = []
    for name, result in zip(names, results, strict=True):
        for clause in (_describe_against(result, results[0]), _describe_falls(result)):
            if clause:
                sentences.append(_wrap(f"{name} {clause}."))
    return [*paragraphs, "\n".join(sentences)]


def _with_names(table: Table, names: list[str]) -> str:
    if not table:
        return ""
    return format_table([[name, *row] for name, row in zip(["arm", *names], table, strict=True)])


def _describe_steps(results: list[ArmResult]) -> str:
    steps = [step for result in results for step in result.steps.values()]
    if min(steps) == max(steps):
        return f"step {steps[0]}"
    return f"last steps that differ, from {min(steps)} to {max(steps)}"


def _describe_target(results: list[ArmResult], names: list[str]) -> str:
    reach = results[0].reach
    if not reach:
        return "No arm ends above its first eval beyond noise, so there is no reward to reach. --reach names one."
    target = reach.target
    title = "Sampled tokens to reach a reward of"
    if target.arm is None:
        return f"{title} {target.reward:g}"
    name = names[[result.arm for result in results].index(target.arm)]
    return f"{title} {target.reward:.3f}, which is {SHARE_OF_GAIN:.0%} of the gain of {name}"


def _describe_against(result: ArmResult, baseline: ArmResult) -> str:
    """Says how an arm starts, goes on and ends beside the first. It is empty if the two cannot be paired."""
    if not result.difference:
        return ""
    clauses = []
    if result.start_difference and result.start_difference.verdict in STARTS:
        clauses.append(STARTS[result.start_difference.verdict])
    if result.whole_curve:
        clauses.append(f"is {result.whole_curve.difference.verdict} along the curve")

    ending = ENDINGS[result.difference.verdict]
    token_ratio = result.mean_tokens / baseline.mean_tokens if baseline.mean_tokens else 1
    if not 1 / SIMILAR_TOKENS <= token_ratio <= SIMILAR_TOKENS:
        ending += f", after {token_ratio:.2f} times the first's tokens"
    return f"{', '.join(clauses)} and {ending}" if clauses else ending


def _describe_falls(result: ArmResult) -> str:
    """Says in how many seeds the arm falls from its best eval, and how far in the worst. It is empty if in none."""
    falls = result.falls
    if not falls:
        return ""
    seed = max(falls, key=lambda seed: falls[seed].peak - falls[seed].end)
    worst = falls[seed]
    verb = "peaks and then falls" if worst.rose_first else "falls"
    return (
        f"{verb} in {len(falls)} of {len(result.seeds)} seeds: "
        f"seed {seed} goes from {worst.peak:.3f} at step {worst.step} to {worst.end:.3f}"
    )


def _notes(comparison: Comparison) -> list[str]:
    """Returns what limits the tables, and what to do about it."""
    everything = [result for results in comparison.values() for result in results]
    others = [result for results in comparison.values() for result in results[1:]]
    gaps = [result.difference for result in others if result.difference]
    left_out = sum(result.evals_left_out for result in everything)
    notes = []
    if len(gaps) < len(others):
        notes.append("Not paired: the arm has no seed and examples in common with the first.")
    if any(result.difference and not result.whole_curve for result in others):
        notes.append("No overlap: one run ended before the other's first eval in training. Lower --eval.interval.")
    if any(_lacks_a_curve(result) for result in everything):
        notes.append("Some curves are a guess, with no eval between their start and their end. Lower --eval.interval.")
    if left_out:
        notes.append(f"Evals that the curves leave out, as flawed, incomplete or of another test: {left_out}.")
    if any(gap.seeds == 1 for gap in gaps):
        notes.append("With one seed, an interval leaves out how much training itself varies. Use three or more.")
    return notes


def _lacks_a_curve(result: ArmResult) -> bool:
    return any(sum(point.step > 0 for point in curve) < 2 for curve in result.curves.values())


def _printable(name: str) -> str:
    """Quotes a name that holds control characters, so that it cannot steer the terminal."""
    return name if name.isprintable() else repr(name)


def _wrap(text: str) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
