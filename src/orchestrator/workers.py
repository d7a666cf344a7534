"""Which environments a config needs, for training and for evals, and starting a worker for each."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from statistics import fmean

from orchestrator.environments import Environment
from orchestrator.worker.protocol import Load, Split
from rl_core.config import Config, Env
from rl_core.config.schema import EvalEnv
from rl_core.events import LOADING, Reporter
from rl_core.service import Launch

MAX_OVERLAP = 0.05


@dataclass
class Workers:
    training: list[Environment]
    evaluated: list[tuple[EvalEnv, Environment]]


@asynccontextmanager
async def start_workers(
    config: Config, training: list[Env], launch: Launch, reporter: Reporter
) -> AsyncIterator[Workers]:
    """An eval of a training environment shares its worker. Leaves when one keeps dying, by raising why."""
    reporter.status(LOADING)
    wanted: list[tuple[Env, list[Split]]] = [(env, ["train"]) for env in training]
    places = []
    for env in config.eval_envs:
        place = next((at for at, (other, _) in enumerate(wanted) if other.source == env.source), len(wanted))
        if place == len(wanted):
            wanted.append((env, []))
        if "eval" not in wanted[place][1]:
            wanted[place][1].append("eval")
        places.append(place)

    async with asyncio.TaskGroup() as tasks:
        with ExitStack() as stack:
            started = []
            for index, (each, splits) in enumerate(wanted):
                load = Load(
                    each.id,
                    each.args,
                    each.version,
                    splits,
                    config.seed,
                    config.model,
                    each.threads,
                    bool(training and places),
                )
                log = launch.folder.log(f"env-{index}")
                started.append(Environment(each, load, log, launch.socket_dir, config.max_restarts, reporter))
                stack.callback(started[-1].close)
                stack.callback(tasks.create_task(started[-1].serve()).cancel)
            for environment in started:
                loaded, name = await environment.loaded, f'env "{environment.label}"'
                sizes = ", ".join(f"{size:,} {split} examples" for split, size in loaded.sizes.items())
                reporter.stage(f"{name} ready: {sizes}")
            evaluated = [(env, started[at]) for env, at in zip(config.eval_envs, places, strict=True)]
            _warn_of_overlap(workers := Workers(started[: len(training)], evaluated), reporter)
            yield workers


def _warn_of_overlap(workers: Workers, reporter: Reporter) -> None:
    trained = {each for worker in workers.training for each in worker.loaded.result().hashes["train"]}
    for env, worker in workers.evaluated:
        loaded = worker.loaded.result()
        share = fmean(each in trained for each in loaded.hashes["eval"]) if trained else loaded.lacks_eval
        if share > MAX_OVERLAP:
            reporter.write(
                "caveat",
                f'env "{env.label}": {share:.0%} of the eval set is the training set, so evals will flatter a model '
                "trained on it. Give it an eval_dataset, or name a held-out [[eval.env]].",
            )
