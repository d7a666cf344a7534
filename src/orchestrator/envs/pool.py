"""Works out which environments a config needs, for training and for evals, and starts a worker for each."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

import numpy as np

from orchestrator.envs.client import EnvClient
from orchestrator.worker.protocol import Load, Split
from rl_core.config import Config, Env
from rl_core.config.evals import EvalEnv
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.run import history

MAX_OVERLAP = 0.05  # the share of an eval set that may be trained on, if it is to count as held out
# Without [eval], the evals before and after training each take this share of the run's rollouts, within these bounds.
DEFAULT_EVAL_SHARE = 0.05
MIN_DEFAULT_EVAL_EXAMPLES = 32
MAX_DEFAULT_EVAL_EXAMPLES = 2000


@dataclass
class EnvEval:
    """Describes one environment's eval."""

    settings: EvalEnv
    environment: EnvClient
    held_out: bool  # whether training never sees its examples
    skipped_rows: frozenset[int] = frozenset()  # the few eval examples that training does see
    split: Split = "eval"


@dataclass
class EnvPool:
    """Holds a run's environments, once they have loaded. One client may be in both lists."""

    training: list[EnvClient]
    evaluated: list[EnvEval]


@dataclass
class _WorkerPlan:
    """Names an environment that needs a worker, and the splits that the worker is to load."""

    env: Env
    splits: list[Split]


@dataclass
class _Overlap:
    """Says which of an environment's eval examples are training examples too."""

    rows: frozenset[int]
    share: float


@asynccontextmanager
async def start_workers(
    config: Config, training: Sequence[Env], launch: Launch, reporter: Reporter
) -> AsyncIterator[EnvPool]:
    """Keeps the workers running within this block. If one keeps dying, the block ends with an error that says why."""
    reporter.status("loading the environments", subject="loading environments")
    plans = [_WorkerPlan(env, ["train"]) for env in training]
    eval_indices = [_plan_eval(plans, env, launch.eval_task.split) for env in config.eval_envs]

    async with asyncio.TaskGroup() as tasks:
        with ExitStack() as cleanup:
            clients = []
            for index, plan in enumerate(plans):
                load = _load_request(plan, config, launch)
                log = launch.folder.log(f"env-{index}")
                client = EnvClient(plan.env, load, log, launch.socket_dir, config.max_restarts, reporter)
                cleanup.callback(client.close)
                serving = tasks.create_task(client.serve())
                cleanup.callback(serving.cancel)
                clients.append(client)
            for client in clients:
                loaded = await client.loaded
                sizes = ", ".join(f"{size:,} {split} examples" for split, size in loaded.sizes.items())
                reporter.stage(f'env "{client.label}" ready: {sizes}')

            training_clients = clients[: len(training)]
            eval_clients = [clients[index] for index in eval_indices]
            yield EnvPool(training_clients, _choose_evals(config, training_clients, eval_clients, launch, reporter))


def _plan_eval(plans: list[_WorkerPlan], env: Env, split: Split) -> int:
    """Adds an eval to the plans, and returns the index of its worker. It shares one that has the same environment."""
    for index, plan in enumerate(plans):
        if plan.env.source == env.source:
            if split not in plan.splits:
                plan.splits.append(split)
            return index
    plans.append(_WorkerPlan(env, [split]))
    return len(plans) - 1


def _load_request(plan: _WorkerPlan, config: Config, launch: Launch) -> Load:
    return Load(
        id=plan.env.id,
        args=plan.env.args,
        version=plan.env.version,
        splits=plan.splits,
        seed=config.seed,
        model=config.model,
        threads=plan.env.threads,
        timeout=plan.env.timeout,
        time_limit=plan.env.time_limit,
        split_rule=launch.folder.split_rule(),
        eval_is_optional=not config.eval,
        images_dir=str(launch.folder.images),
        sees_images=launch.setup.sees_images or bool(config.images and config.images.enabled),
    )


def _choose_evals(
    config: Config, training: list[EnvClient], eval_clients: list[EnvClient], launch: Launch, reporter: Reporter
) -> list[EnvEval]:
    configured = zip(config.eval_envs, eval_clients, strict=True)
    if launch.eval_task.split == "train":
        return [EnvEval(env, client, held_out=False, split="train") for env, client in configured]
    if config.eval:
        return [_configured_eval(env, client, training, reporter) for env, client in configured]
    return _default_evals(config, training, launch, reporter)


def _configured_eval(env: EvalEnv, client: EnvClient, training: list[EnvClient], reporter: Reporter) -> EnvEval:
    overlap = _overlap(client, training)
    if overlap.share > MAX_OVERLAP:
        reporter.write(
            "caveat",
            f'env "{env.label}": {overlap.share:.0%} of the eval set is the training set, so evals will flatter a '
            "model trained on it. Give it an eval_dataset, or name a held-out [[eval.env]].",
        )
        return EnvEval(env, client, held_out=False)
    return EnvEval(env, client, held_out=True, skipped_rows=overlap.rows)


def _default_evals(config: Config, training: list[EnvClient], launch: Launch, reporter: Reporter) -> list[EnvEval]:
    """Returns an eval before and after training for each environment that has held-out examples."""
    affordable = int(config.max_steps * config.batch_size * DEFAULT_EVAL_SHARE / len(training))
    default_count = min(max(affordable, MIN_DEFAULT_EVAL_EXAMPLES), MAX_DEFAULT_EVAL_EXAMPLES)
    # A resumed run keeps its examples, even if it now has more steps.
    earlier_counts = {record.env: record.examples for record in history.evals(launch.folder)}
    evals = []
    for env, client in zip(config.env, training, strict=True):
        if "eval" not in client.loaded.result().sizes:
            reporter.stage(f'env "{env.label}" has no eval examples, so it gets no held-out score')
            continue
        overlap = _overlap(client, training)
        if overlap.share > MAX_OVERLAP:
            reason = f"{overlap.share:.0%} of its eval examples are trained on"
            reporter.stage(f'env "{env.label}" gets no held-out score: {reason}')
            continue
        count = earlier_counts.get(env.label, default_count)
        settings = EvalEnv(**env.keys_for_eval(), interval=config.max_steps, num_examples=count)
        evals.append(EnvEval(settings, client, held_out=True, skipped_rows=overlap.rows))
    return evals


def _overlap(client: EnvClient, training: list[EnvClient]) -> _Overlap:
    """Compares an environment's eval examples with the training examples of all environments."""
    # If its training examples stand in for an eval split, they are held out only from a run that trains on others.
    if client.loaded.result().lacks_eval and (client in training or not training):
        return _Overlap(frozenset(), 1.0)
    eval_hashes = example_hashes(client, "eval")
    is_trained_on = np.zeros(len(eval_hashes), bool)
    for other in training:
        is_trained_on |= np.isin(eval_hashes, example_hashes(other, "train"))
    rows = np.flatnonzero(is_trained_on).tolist()
    return _Overlap(frozenset(rows), float(is_trained_on.mean()))


def example_hashes(client: EnvClient, split: Split) -> np.ndarray:
    hexadecimal = client.loaded.result().hashes[split]
    return np.frombuffer(bytes.fromhex(hexadecimal), np.uint64)
