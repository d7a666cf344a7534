"""Words what a run's last line says: whether the model improved, and its scores before and after training."""

from typing import Literal, NamedTuple

from rl.launch.gains import PairedGain, eval_gain, validation_gain
from rl_core.run import history
from rl_core.run.folder import RunFolder
from rl_core.run.history import EvalRecord

Change = Literal["improved", "got worse", "did not improve beyond noise"]


class FinalScore(NamedTuple):
    env: str
    text: str
    is_held_out: bool
    change: Change | None = None  # unknown without two scores that can be compared


class Conclusion(NamedTuple):
    clauses: list[str]  # the first says whether the model improved, and the others give the scores
    has_improved: bool = False


def conclude(folder: RunFolder) -> Conclusion:
    """Returns what the run has achieved. Only held-out examples can show that the model improved."""
    rows = list(history.steps(folder))
    if not rows:
        return Conclusion([])
    is_sft = history.is_sft_step(rows[-1])
    scores = _validation_scores(folder, rows[-1]) if is_sft else final_scores(folder)
    texts = [score.text for score in scores]
    held_out = [score for score in scores if score.is_held_out]
    changes = {score.change for score in held_out}

    if not any(row.get("grad_norm") for row in rows):
        return Conclusion(["no step had a gradient, so the weights are as they began", *texts])
    if not held_out:
        finding = "with no held-out score, it is unknown whether the model improved"
    elif changes == {None}:
        finding = "it is unknown whether the model improved"
    elif len(changes) == 1:
        finding = f"the model {held_out[0].change}"
    else:
        by_env = [f'{score.change} on "{score.env}"' for score in held_out if score.change]
        finding = f"the model {', and '.join(by_env)}"
    return Conclusion([finding, *texts], has_improved=changes == {"improved"})


def final_scores(folder: RunFolder) -> list[FinalScore]:
    """Returns a score for each environment that was evaluated at the run's last step."""
    last_step = history.last_step(folder)
    if not last_step:
        return []
    records = history.evals(folder)
    before = {record.env: record for record in records if record.step == 0}
    after = [record for record in records if record.step == last_step and record.held_out is not None]
    return [_eval_score(folder, before.get(record.env), record) for record in after]


def _eval_score(folder: RunFolder, before: EvalRecord | None, after: EvalRecord) -> FinalScore:
    is_held_out = bool(after.held_out)
    examples = f'{after.examples:,} {"held-out" if is_held_out else "training"} examples of "{after.env}"'
    if after.score is None:
        return FinalScore(after.env, f"no score on {examples}, since in the last eval {after.flaw}", is_held_out)

    gain = eval_gain(folder, before, after) if before else None
    shown = [before, after] if before and gain else [after]
    is_accuracy = all(_is_accuracy(folder, record) for record in shown)
    title = f"{'accuracy' if is_accuracy else 'reward'} on {examples}"
    style = ".1%" if is_accuracy else ".3f"

    if not before:
        return FinalScore(after.env, f"{title}: {after.score:{style}} after training", is_held_out)
    if not gain:
        text = f"{title}: {after.score:{style}} after training; {_why_incomparable(before, after)}"
        return FinalScore(after.env, text, is_held_out)
    difference = _difference(gain.mean, gain.least, gain.most, style)
    text = f"{title}: {before.score:{style}} before, {after.score:{style}} after, {difference}"
    return FinalScore(after.env, text, is_held_out, _change(gain))


def _validation_scores(folder: RunFolder, last_row: history.StepRow) -> list[FinalScore]:
    """Returns SFT's one score, unless it has none."""
    loss = last_row["val/loss"]
    if loss is None:
        return []
    gain = validation_gain(folder, 0, last_row["step"])
    if not gain:
        text = f"validation loss {loss:.4f} after training; none from before it is on record for these examples"
        return [FinalScore("sft", text, is_held_out=True)]
    title = f"validation loss on {len(history.validation_losses(folder, 0)):,} held-out examples"
    difference = _difference(-gain.mean, -gain.most, -gain.least, ".4f")
    text = f"{title}: {loss + gain.mean:.4f} before, {loss:.4f} after, {difference}"
    return [FinalScore("sft", text, is_held_out=True, change=_change(gain))]


def _difference(mean: float, lower: float, upper: float, style: str) -> str:
    return f"difference {mean:+{style}} (95%: {lower:+{style}} to {upper:+{style}})"


def _change(gain: PairedGain) -> Change:
    if gain.least > 0:
        return "improved"
    if gain.most < 0:
        return "got worse"
    return "did not improve beyond noise"


def _why_incomparable(before: EvalRecord, after: EvalRecord) -> str:
    if before.flaw:
        return f"in the eval before training, {before.flaw}"
    if not before.is_same_test(after):
        return "the eval before it had other examples or settings, or another version of the environment"
    return "the eval before it had other examples"


def _is_accuracy(folder: RunFolder, record: EvalRecord) -> bool:
    rewards = {rollout["reward"] for rollout in history.eval_rollouts(folder, record)}
    return rewards <= {0, 1} and record.reward_range == (0, 1)
