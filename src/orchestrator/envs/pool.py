"""Which environments a config needs, for training and for evals, and starting a worker for each."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

import numpy as np

from orchestrator.envs.client import EnvClient
from orchestrator.worker.protocol import Load, Split
from rl_core.config import Config, Env
from rl_core.config.schema import EvalEnv
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.run import history

MAX_OVERLAP = 0.05
# Without [eval], the evals before and after training each take this share of the run's rollouts, within these bounds.
DEFAULT_EVAL_SHARE, DEFAULT_EVAL_EXAMPLES = 0.05, (32, 2000)


@dataclass
class Evaluated:
    settings: EvalEnv
    environment: EnvClient
    held_out: bool  # whether training never sees its examples
    skipped_rows: frozenset[int] = frozenset()  # the few eval examples that training does see
    split: Split = "eval"


@dataclass
class EnvPool:
    training: list[EnvClient]
    evaluated: list[Evaluated]


@asynccontextmanager
async def start_workers(
    config: Config, training: list[Env], launch: Launch, reporter: Reporter
) -> AsyncIterator[EnvPool]:
    """An eval of a training environment shares its worker. Leaves when one keeps dying, by raising why."""
    reporter.status("loading the environments", subject="loading environments")
    wanted: list[tuple[Env, list[Split]]] = [(env, ["train"]) for env in training]
    places = []
    for env in config.eval_envs:
        place = next((at for at, (other, _) in enumerate(wanted) if other.source == env.source), len(wanted))
        if place == len(wanted):
            wanted.append((env, []))
        if launch.eval_task.split not in wanted[place][1]:
            wanted[place][1].append(launch.eval_task.split)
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
                    timeout=each.timeout,
                    time_limit=each.time_limit,
                    split_rule=launch.folder.split_rule(),
                    eval_is_optional=not config.eval,
                )
                log = launch.folder.log(f"env-{index}")
                started.append(EnvClient(each, load, log, launch.socket_dir, config.max_restarts, reporter))
                stack.callback(started[-1].close)
                stack.callback(tasks.create_task(started[-1].serve()).cancel)
            for environment in started:
                loaded, name = await environment.loaded, f'env "{environment.label}"'
                sizes = ", ".join(f"{size:,} {split} examples" for split, size in loaded.sizes.items())
                reporter.stage(f"{name} ready: {sizes}")
            trained = started[: len(training)]
            stated = zip(config.eval_envs, places, strict=True)
            if launch.eval_task.split == "train":
                yield EnvPool(trained, [Evaluated(env, started[at], False, split="train") for env, at in stated])
            elif config.eval:
                yield EnvPool(trained, [_stated_eval(env, started[at], trained, reporter) for env, at in stated])
            else:
                yield EnvPool(trained, _default_evals(config, trained, launch, reporter))


def _stated_eval(env: EvalEnv, worker: EnvClient, trained: list[EnvClient], reporter: Reporter) -> Evaluated:
    seen, share = _trained_on(worker, trained)
    if share > MAX_OVERLAP:
        reporter.write(
            "caveat",
            f'env "{env.label}": {share:.0%} of the eval set is the training set, so evals will flatter a model '
            "trained on it. Give it an eval_dataset, or name a held-out [[eval.env]].",
        )
        return Evaluated(env, worker, held_out=False)
    return Evaluated(env, worker, held_out=True, skipped_rows=seen)


def _default_evals(config: Config, trained: list[EnvClient], launch: Launch, reporter: Reporter) -> list[Evaluated]:
    """An eval before and after training, of each environment that has held-out examples."""
    fewest, most = DEFAULT_EVAL_EXAMPLES
    affordable = int(config.max_steps * config.batch_size * DEFAULT_EVAL_SHARE / len(trained))
    # A resumed run keeps its examples, even if it now has more steps.
    earlier = {record.env: record.examples for record in history.evals(launch.folder)}
    found = []
    for env, worker in zip(config.env, trained, strict=True):
        if "eval" not in worker.loaded.result().sizes:
            reporter.stage(f'env "{env.label}" has no eval examples, so it gets no held-out score')
            continue
        seen, share = _trained_on(worker, trained)
        if share > MAX_OVERLAP:
            reporter.stage(f'env "{env.label}" gets no held-out score: {share:.0%} of its eval examples are trained on')
        else:
            count = earlier.get(env.label, min(max(affordable, fewest), most))
            settings = EvalEnv(**env.model_dump(), interval=config.max_steps, num_examples=count)
            found.append(Evaluated(settings, worker, held_out=True, skipped_rows=seen))
    return found


def _trained_on(worker: EnvClient, trained: list[EnvClient]) -> tuple[frozenset[int], float]:
    """Returns the rows of the worker's eval examples that are training examples too, and their share."""

    def hashes(environment: EnvClient, split: Split) -> np.ndarray:
        return np.frombuffer(bytes.fromhex(environment.loaded.result().hashes[split]), np.uint64)

    if worker.loaded.result().lacks_eval and (worker in trained or not trained):
        return frozenset(), 1.0
    own = hashes(worker, "eval")
    seen = np.zeros(len(own), bool)
    for other in trained:
        seen |= np.isin(own, hashes(other, "train"))
    return frozenset(np.flatnonzero(seen).tolist()), float(seen.mean())
