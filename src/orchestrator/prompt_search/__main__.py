"""This program is the orchestrator of `rl gepa`. It tests the first prompt, searches, and tests the best one."""

import asyncio
import math
from dataclasses import replace
from typing import Any

from gepa.api import optimize

from orchestrator.chat.messages import content_text
from orchestrator.evals.connect import connect_endpoint, connect_inference_server
from orchestrator.evals.runner import Evaluator, GenerateTurn
from orchestrator.evals.sampling import GREEDY, choose_eval_sampling
from orchestrator.generation.conversation import first_request
from orchestrator.prompt_search.adapter import COMPONENT, GepaAdapter
from orchestrator.prompt_search.examples import Division, divide
from orchestrator.startup import Startup, without_trainer
from rl_core.config import Sampling
from rl_core.config.gepa import Gepa
from rl_core.errors import InputError, RunError
from rl_core.run.tasks import PromptSearchTask, read_task
from rl_core.service import run_service


async def improve_prompt(startup: Startup) -> None:
    config, folder, reporter = startup.config, startup.launch.folder, startup.reporter
    settings = config.gepa or Gepa()
    pool = await startup.start_environments(training=config.env)
    held_out = {evaluated.environment: evaluated for evaluated in pool.evaluated}
    divisions = [divide(env, held_out.get(env), settings, config.seed) for env in pool.training]
    first_round = sum(len(division.validation) for division in divisions)
    if settings.max_calls <= first_round:
        raise InputError(
            f"gepa.max_calls = {settings.max_calls}, but scoring the first prompt takes {first_round}. Raise it."
        )
    sampling, generate_turn, reflect_turn = await _connect_models(startup, settings)

    async def test(step: int, title: str) -> None:
        for division in divisions:
            report = await Evaluator(folder, config.seed, reporter).run(division.test, generate_turn, sampling, step)
            reporter.stage(f'"{report.env}", with {title}: {report.figures()}')
            if report.verdict == "broken":
                raise RunError(f'the eval of "{report.env}" is broken.\n{report.diagnosis()}')

    await test(0, "its own prompt")
    opening = (await first_request(pool.training[0])).messages[0]
    first_prompt = content_text(opening["content"]) if opening["role"] == "system" else ""
    adapter = GepaAdapter(
        asyncio.get_running_loop(), generate_turn, reflect_turn, first_prompt, reporter, folder.best_prompt
    )
    best_prompt = await _search(adapter, divisions, settings, config.seed)
    adapter.save(best_prompt)
    if best_prompt != first_prompt:
        adapter.use(best_prompt, [division.train[0] for division in divisions])
        await test(1, "the best prompt")


async def _connect_models(startup: Startup, settings: Gepa) -> tuple[Sampling, GenerateTurn, GenerateTurn]:
    """Returns how rollouts are sampled, what samples them, and what reflects."""
    config, launch = startup.config, startup.launch
    task = read_task(launch.folder, PromptSearchTask)
    for_reflection = Sampling(max_tokens=settings.reflection_max_tokens)
    url, key_var = launch.eval_task.endpoint, launch.eval_task.api_key_var
    if url:
        sampling = config.sampling.model_copy(update=GREEDY if task.is_greedy else {})
        generate_turn = connect_endpoint(startup, url, key_var, config.model, sampling)
        reflect_turn = connect_endpoint(startup, url, key_var, config.model, for_reflection)
    else:
        sampler = await connect_inference_server(startup)
        as_in_evals = choose_eval_sampling(config, launch.model_dir, sampler.chat.has_reasoning, earlier_evals=[])
        sampling = as_in_evals if task.is_greedy else config.sampling
        generate_turn = replace(sampler, sampling=sampling).answer
        reflect_turn = replace(sampler, sampling=for_reflection).answer
    if task.reflection_url:
        reflector = (task.reflection_url, task.reflection_key_var, task.reflection_model)
        reflect_turn = connect_endpoint(startup, *reflector, for_reflection)
    return sampling, generate_turn, reflect_turn


async def _search(adapter: GepaAdapter, divisions: list[Division], settings: Gepa, seed: int) -> str:
    train = [example for division in divisions for example in division.train]
    validation = [example for division in divisions for example in division.validation]
    adapter.reporter.stage(f"searching, with {len(train)} examples to reflect on and {len(validation)} to choose by")
    options: dict[str, Any] = {
        "seed_candidate": {COMPONENT: adapter.first_prompt},
        "trainset": train,
        "valset": validation,
        "perfect_score": max(map(_full_reward, divisions)),
        "adapter": adapter,
        "reflection_lm": adapter.reflect,
        "reflection_minibatch_size": settings.minibatch_size,
        "max_metric_calls": settings.max_calls,
        "stop_callbacks": adapter.should_stop,
        "logger": adapter,
        "track_best_outputs": False,
        "seed": seed,
    }
    try:
        result: Any = await asyncio.to_thread(lambda: optimize(**options))
    except asyncio.CancelledError as error:
        adapter.failure = error  # so that the thread ends
        raise
    if adapter.failure:
        raise adapter.failure
    scores = result.val_aggregate_scores
    adapter.reporter.stage(
        f"{adapter.reflections} reflections gave {len(scores) - 1} prompts worth trying. "
        f"On the examples that chose it, the best scores {max(scores):.3f}, and the first {scores[0]:.3f}"
    )
    return result.candidates[result.best_idx][COMPONENT]


def _full_reward(division: Division) -> float:
    """gepa does not reflect on rollouts that all have this reward."""
    environment = division.test.environment
    _, highest = environment.loaded.result().reward_range
    return highest if environment.scale.is_certain else math.inf


if __name__ == "__main__":
    run_service("orchestrator", without_trainer(improve_prompt))
