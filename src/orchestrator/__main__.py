"""This program sets up the orchestrator of an RL run, and then hands over to the loop in `loop.py`."""

from dataclasses import dataclass, replace

from orchestrator.algorithm.algorithms import Algorithms
from orchestrator.algorithm.sources import RolloutSources
from orchestrator.chat.template import ChatTemplate
from orchestrator.checkpoints import RlCheckpointer
from orchestrator.envs.pool import EnvPool
from orchestrator.evals.baseline import run_baseline
from orchestrator.evals.dry_run import try_environments
from orchestrator.evals.early_stopping import EarlyStopping
from orchestrator.evals.periodic import PeriodicEvals
from orchestrator.evals.plan import eval_plans
from orchestrator.evals.runner import Evaluator
from orchestrator.evals.sampling import choose_eval_sampling
from orchestrator.generation.device_owner import DeviceOwner, TurnTakingOwner
from orchestrator.generation.router import Router
from orchestrator.generation.sampler import Sampler
from orchestrator.generation.serving import FullModelServing, LoraServing
from orchestrator.generation.weight_sync_check import Disagreement, check_weight_sync
from orchestrator.loop import RlLoop
from orchestrator.metrics.health.recall import start_monitor
from orchestrator.metrics.recorder import StepRecorder
from orchestrator.metrics.wandb_logger import WandbLogger
from orchestrator.metrics.writer import MetricsWriter
from orchestrator.rollouts.groups import GroupCollector
from orchestrator.schedule import Schedule
from orchestrator.startup import Startup, run_with_trainer
from orchestrator.trainer_client import TrainerClient
from rl_core.config import Config, Sampling
from rl_core.config.evals import Eval
from rl_core.errors import NothingToLearn, RunError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Ready
from rl_core.run import fingerprints, history
from rl_core.service import run_service


@dataclass
class RolloutParts:
    """What both training and the dry run need, once the servers hold the trainer's first weights."""

    environments: EnvPool
    sampler: Sampler
    eval_sampling: Sampling
    sources: RolloutSources
    device: DeviceOwner


async def train(startup: Startup, trainer: TrainerClient) -> None:
    chat = load_chat_template(startup)
    wandb = startup.start_wandb()
    parts = await start_rollouts(startup, trainer, chat)
    evaluator = Evaluator(startup.launch.folder, startup.config.seed, startup.reporter, wandb)

    changed_envs = record_fingerprints(parts.environments, startup.launch, startup.reporter)
    is_resumed = startup.launch.step > 0
    if not is_resumed:
        await run_baseline(startup.config, with_rewards(parts), parts.sampler, evaluator)
    loop = build_loop(startup, trainer, parts, build_evals(startup, parts, evaluator), wandb)
    if is_resumed:
        await loop.checkpoints.restore(changed_envs)

    await loop.run()
    loop.checkpoints.write_final()
    report_end(loop, startup.config, startup.reporter)


async def dry_run(startup: Startup, trainer: TrainerClient) -> None:
    """Starts everything that training would, scores a few groups of each environment, and trains nothing."""
    parts = await start_rollouts(startup, trainer, load_chat_template(startup))
    evaluator = Evaluator(startup.launch.folder, startup.config.seed, startup.reporter)
    await try_environments(startup.config, parts.environments, parts.sampler, parts.eval_sampling, evaluator)
    await trainer.finish_without_training()


def with_rewards(parts: RolloutParts) -> EnvPool:
    """Leaves out the environments that need no reward, since a baseline says only whether rewards would teach."""
    without_reward = parts.sources.algorithms.envs_without_reward
    training = [env for env in parts.environments.training if env.label not in without_reward]
    return replace(parts.environments, training=training)


def load_chat_template(startup: Startup) -> ChatTemplate:
    chat = startup.load_chat_template()
    if startup.config.sampling.enable_thinking is not None and not chat.has_thinking_switch:
        startup.reporter.warn("sampling.enable_thinking has no effect: this model's chat template has no such switch.")
    return chat


async def start_rollouts(startup: Startup, trainer: TrainerClient, chat: ChatTemplate) -> RolloutParts:
    """Starts the environments, and gets the trainer's first weights onto the inference servers."""
    config = startup.config
    launch = startup.launch
    router = await startup.connect_router(LoraServing() if config.lora.enabled else FullModelServing())
    environments = await startup.start_environments(config.env)
    device = TurnTakingOwner(router) if launch.sizes.takes_turns else DeviceOwner()
    ready = await load_first_version(startup, router, trainer, chat, device)

    sampler = startup.new_sampler(router, chat)
    algorithms = Algorithms(config, ready.losses, launch, startup.reporter)
    sources = await RolloutSources.connect(algorithms, sampler, config, launch, startup.stack)
    for environment in environments.training:
        environment.with_info = bool(algorithms.of(environment.label).annotator)
    startup.reporter.stage(f"a batch is {config.describe_batch()}")
    eval_sampling = choose_eval_sampling(config, launch.model_dir, chat.has_reasoning, history.evals(launch.folder))
    return RolloutParts(environments, sampler, eval_sampling, sources, device)


async def load_first_version(
    startup: Startup, router: Router, trainer: TrainerClient, chat: ChatTemplate, device: DeviceOwner
) -> Ready:
    """Waits for the servers and the trainer, and runs the weight-sync check on the trainer's first weights."""
    config, reporter = startup.config, startup.reporter
    replicas = await router.wait_until_up()
    reporter.stage("inference ready" if replicas == 1 else f"inference ready: {replicas} replicas")
    reporter.status("waiting for the trainer's first weights")
    async with device.trainers_turn():
        ready = await trainer.wait_until_ready(waits_for_device=device.takes_turns)

    reporter.status("running the weight-sync check")
    try:
        agreement = await check_weight_sync(router, chat, ready, trainer.score_probe, device, config.max_seq_len)
    except Disagreement as error:
        raise RunError(f'"{config.model}" cannot be trained with these settings: {error}') from None
    await router.drop_unused_weights()
    reporter.stage(
        f"weight-sync check passed: a probe moves logprobs by {agreement.effect:.2g}, "
        f"and server and trainer agree to {agreement.error:.1g}"
    )
    return ready


def record_fingerprints(environments: EnvPool, launch: Launch, reporter: Reporter) -> list[str]:
    """Says what has changed since the checkpoint, and returns the environments that have other training examples."""
    labels = {environment: environment.label for environment in environments.training}
    for evaluated in environments.evaluated:
        labels.setdefault(evaluated.environment, f"eval/{evaluated.environment.label}")

    changed_envs = []
    for environment, label in labels.items():
        changes = fingerprints.record(launch.folder, launch.step, label, environment.loaded.result().fingerprints)
        if not changes:
            continue
        text = f'env "{environment.label}": its {fingerprints.in_words(changes)} changed after step {launch.step}.'
        if changes != ["train"]:
            text += " Evals from now on are not compared with those before."
        reporter.write("caveat", text)
        if "train" in changes:
            changed_envs.append(label)
    return changed_envs


def is_deterministic(config: Config, launch: Launch) -> bool:
    """Tells whether one seed can give one result, which takes synchronous training and one CPU server of our own."""
    has_one_cpu_server = launch.inference_device == "cpu" and len(launch.servers) == 1 and not config.inference.url
    return config.max_staleness == 0 and has_one_cpu_server


def build_evals(startup: Startup, parts: RolloutParts, evaluator: Evaluator) -> PeriodicEvals:
    config = startup.config
    plans = eval_plans(parts.environments)
    for plan in plans:
        plan.announce(startup.reporter)
    patience = (config.eval or Eval()).patience
    early_stopping = EarlyStopping(patience, plans, parts.eval_sampling, config.seed, startup.launch.folder)
    return PeriodicEvals(
        config,
        plans,
        parts.sampler,
        parts.eval_sampling,
        evaluator,
        early_stopping,
        blocks_training=is_deterministic(config, startup.launch) or parts.device.takes_turns,
    )


def build_loop(
    startup: Startup, trainer: TrainerClient, parts: RolloutParts, evals: PeriodicEvals, wandb: WandbLogger | None
) -> RlLoop:
    config = startup.config
    launch = startup.launch
    writer = MetricsWriter(launch.folder, wandb)
    groups = GroupCollector(
        config,
        parts.environments.training,
        parts.sources,
        writer.elapsed,
        startup.reporter,
        use_cohorts=is_deterministic(config, launch),
    )
    return RlLoop(
        schedule=Schedule(config.groups_per_batch, config.max_steps, config.max_staleness, launch.step),
        groups=groups,
        algorithms=parts.sources.algorithms,
        trainer=trainer,
        router=parts.sampler.router,
        device=parts.device,
        evals=evals,
        checkpoints=RlCheckpointer(config, launch, groups, parts.sources.algorithms, evals),
        recorder=build_recorder(startup, parts, writer),
        reporter=startup.reporter,
    )


def build_recorder(startup: Startup, parts: RolloutParts, writer: MetricsWriter) -> StepRecorder:
    config = startup.config
    without_reward = parts.sources.algorithms.envs_without_reward
    health = start_monitor(config, parts.environments.training, startup.launch.folder, startup.reporter, without_reward)
    filters_examples = bool(config.buffer and config.buffer.filters)
    return StepRecorder(startup.launch.folder, writer, health, filters_examples)


def report_end(loop: RlLoop, config: Config, reporter: Reporter) -> None:
    """Says why the run has stopped short, if it has. Raises if it had no signal and the task is not solved."""
    health = loop.recorder.health
    last_step = loop.schedule.last_step
    if health.has_no_signal:
        if not health.is_solved:
            raise NothingToLearn(health.diagnosis())
        health.say_solved(last_step)
        reason = f"{health.max_flat_steps} steps in a row had nothing left to teach (max_flat_steps)"
    else:
        health.say_lasting_trouble(last_step)
        reason = "the evals stopped improving (eval.patience)"
    if last_step < config.max_steps:
        reporter.stage(f"stopped early at step {last_step}: {reason}", last_step)


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    if launch.sizes.takes_turns:
        config = config.synchronous()
    run_with_trainer(dry_run if launch.dry_run else train, config, launch, reporter)


if __name__ == "__main__":
    run_service("orchestrator", main)
