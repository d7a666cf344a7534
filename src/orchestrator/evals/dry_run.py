"""The dry run scores a few groups of every training and eval environment, to show that each of them works."""

from dataclasses import replace

from orchestrator.envs.pool import EnvPool
from orchestrator.evals.baseline import diagnose
from orchestrator.evals.plan import EvalPlan, eval_plans, training_plans
from orchestrator.evals.runner import Evaluator
from orchestrator.generation.sampler import Sampler
from rl_core.config import Config, Sampling
from rl_core.errors import RunError

GROUPS = 4  # of each environment


async def try_environments(
    config: Config, environments: EnvPool, sampler: Sampler, eval_sampling: Sampling, evaluator: Evaluator
) -> None:
    """Reports a verdict on each environment, and raises at the first that is broken."""
    for plan in training_plans(environments, GROUPS, config.rollouts_per_example):
        await _try_plan(plan, sampler, evaluator)
    eval_sampler = sampler.for_eval(sampler.router.versions.newest, eval_sampling)
    for plan in eval_plans(environments):
        await _try_plan(replace(plan, examples=GROUPS), eval_sampler, evaluator)


async def _try_plan(plan: EvalPlan, sampler: Sampler, evaluator: Evaluator) -> None:
    outcomes = await evaluator.roll_out(plan, sampler.answer)
    report = diagnose(plan, outcomes, sampler, evaluator, in_history=True)
    text = f'dry run ({plan.split}) of "{report.env}": {report.figures()}\n{report.diagnosis()}'
    if report.verdict == "broken":
        raise RunError(text)
    evaluator.reporter.write(
        "warning" if report.predicts_trouble else "stage", text, "baseline" if plan.split == "train" else ""
    )
