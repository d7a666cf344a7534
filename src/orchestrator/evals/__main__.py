"""This program is the orchestrator of `rl eval`. It evaluates one model, adapter or endpoint, and trains nothing."""

from orchestrator.evals.connect import connect_endpoint, connect_inference_server
from orchestrator.evals.plan import eval_plans
from orchestrator.evals.runner import Evaluator
from orchestrator.startup import Startup, without_trainer
from rl_core.service import run_service


async def evaluate(startup: Startup) -> None:
    config, task, reporter = startup.config, startup.launch.eval_task, startup.reporter
    environments = await startup.start_environments(training=[])
    if task.endpoint:
        generate_turn = connect_endpoint(startup, task.endpoint, task.api_key_var, config.model, config.eval_sampling)
    else:
        generate_turn = (await connect_inference_server(startup)).answer

    evaluator = Evaluator(startup.launch.folder, config.seed, reporter)
    for plan in eval_plans(environments):
        plan.announce(reporter)
        report = await evaluator.run(plan, generate_turn, config.eval_sampling, step=0)
        reporter.stage(f'"{report.env}": {report.figures()}\n{report.diagnosis()}')


if __name__ == "__main__":
    run_service("orchestrator", without_trainer(evaluate))
