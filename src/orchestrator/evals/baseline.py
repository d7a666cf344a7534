"""The baseline asks, before step 1, whether training can learn anything in each environment.

So it uses training's examples, sampling settings and group size, and not those of the evals.
"""

from dataclasses import replace

import msgspec

from orchestrator.envs.pool import EnvPool
from orchestrator.envs.scores import GroupOutcome
from orchestrator.evals.plan import EvalPlan, training_plans
from orchestrator.evals.runner import Evaluator, judge
from orchestrator.generation.sampler import Sampler
from orchestrator.metrics.verdict import EvalReport
from rl_core.config import Config
from rl_core.config.evals import Eval
from rl_core.errors import RunError

# The baseline takes a batch's worth of groups, within these bounds.
MIN_GROUPS = 8
MAX_GROUPS = 16
GROUPS_TO_WARN = 32  # so few groups often look bad by chance, so a bad verdict is tested on this many


async def run_baseline(config: Config, environments: EnvPool, sampler: Sampler, evaluator: Evaluator) -> None:
    """Reports a verdict on each training environment, and raises if every rollout of one has failed."""
    settings = config.eval or Eval()
    if not (settings.eval_base_model and settings.num_examples):
        return
    examples = min(max(config.groups_per_batch, MIN_GROUPS), MAX_GROUPS)
    evaluated_labels = {env.label for env in config.eval_envs}
    for plan in training_plans(environments, examples, config.rollouts_per_example):
        sampled, outcomes = await _sample_until_sure(plan, config.extra_rollouts, sampler, evaluator)
        report = diagnose(sampled, outcomes, sampler, evaluator, in_history=plan.label not in evaluated_labels)
        text = f'baseline of "{report.env}": {report.figures()}\n{report.diagnosis()}'
        if report.errors == 1:
            raise RunError(text)
        evaluator.reporter.write("warning" if report.predicts_trouble else "stage", text, subject="baseline")


async def _sample_until_sure(
    plan: EvalPlan, extra_rollouts: int, sampler: Sampler, evaluator: Evaluator
) -> tuple[EvalPlan, list[GroupOutcome]]:
    """Samples the plan's groups, and more if those would lead to a warning. Returns what it sampled, and the groups."""
    outcomes = await evaluator.roll_out(plan, sampler.answer)
    _, report = judge(plan, outcomes)
    if report.predicts_trouble and not report.is_flawed:
        sampled_rows = frozenset(plan.rows(evaluator.seed))
        further = replace(plan, examples=GROUPS_TO_WARN - len(outcomes), skipped_rows=sampled_rows)
        outcomes += await evaluator.roll_out(further, sampler.answer)
        plan = replace(plan, examples=len(outcomes))
        _, report = judge(plan, outcomes)

    # Where successes are rare, nearly every group in training gets its extra rollouts, and so more groups vary.
    if extra_rollouts and report.verdict == "too_hard" and report.signal:
        plan = replace(plan, rollouts_per_example=plan.rollouts_per_example + extra_rollouts)
        outcomes = await evaluator.roll_out(plan, sampler.answer)
    return plan, outcomes


def diagnose(
    plan: EvalPlan, outcomes: list[GroupOutcome], sampler: Sampler, evaluator: Evaluator, in_history: bool
) -> EvalReport:
    """Records an eval before training, and adds its report to the baselines, which the web page shows."""
    report = evaluator.record(plan, outcomes, sampler.sampling, step=0, in_history=in_history)
    with evaluator.folder.baselines.open("ab") as file:
        file.write(msgspec.json.encode(report) + b"\n")
    return report
