"""This program sets up the orchestrator of an SFT run, and then hands over to the loop in `loop.py`."""

from functools import partial

from orchestrator.checkpoints import Checkpointer
from orchestrator.metrics.writer import MetricsWriter
from orchestrator.sft.batches import SftBatches
from orchestrator.sft.data import read_data
from orchestrator.sft.loop import SftLoop
from orchestrator.startup import Startup, run_with_trainer
from orchestrator.trainer_client import TrainerClient
from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.images import decoding
from rl_core.launch import Launch
from rl_core.messages import Group
from rl_core.run import fingerprints, history
from rl_core.run.folder import RunFolder
from rl_core.service import run_service
from rl_envs._data import images
from rl_envs._notes import Listener


async def train(startup: Startup, trainer: TrainerClient) -> None:
    config = startup.config
    launch = startup.launch
    assert config.sft
    writer = MetricsWriter(launch.folder, startup.start_wandb())
    batches = load_batches(startup)
    validation = await send_validation(startup, trainer, batches)
    loop = SftLoop(
        batches=batches,
        trainer=trainer,
        checkpoints=Checkpointer(config, launch),
        writer=writer,
        batch_size=config.batch_size,
        validation_interval=config.sft.validation_interval if validation else None,
        steps_done=launch.step,
        last_step=config.max_steps,
    )
    await loop.run()
    loop.checkpoints.write_final()


async def dry_run(startup: Startup, trainer: TrainerClient) -> None:
    """Reads the data, tokenizes one batch, and trains nothing."""
    batches = load_batches(startup)
    await send_validation(startup, trainer, batches)
    batches.take(startup.config.batch_size)
    await trainer.finish_without_training()


def load_batches(startup: Startup) -> SftBatches:
    config = startup.config
    reporter = startup.reporter
    folder = startup.launch.folder
    assert config.sft
    reporter.status("reading the data")
    chat = startup.load_chat_template()
    images.CHECK.set(decoding.check if chat.images else None)
    listener = Listener(reporter.stage, partial(reporter.write, "caveat"))
    examples = read_data(config.sft, config.model, listener, any_split=folder.read_stamp().format == 1)
    batches = SftBatches(config, examples, chat, reporter, examples_seen(folder), folder.split_rule())
    record_fingerprints(batches, startup.launch, reporter)
    return batches


def examples_seen(folder: RunFolder) -> int:
    """Returns the run's place in its data, which the last recorded step holds."""
    rows = list(history.steps(folder))
    return int(rows[-1]["examples/seen"]) if rows else 0


def record_fingerprints(batches: SftBatches, launch: Launch, reporter: Reporter) -> None:
    """Says whether the examples have changed since the checkpoint."""
    changes = fingerprints.record(launch.folder, launch.step, "sft", batches.fingerprints())
    if not changes:
        return
    text = f"the {fingerprints.in_words(changes)} changed after step {launch.step}."
    if "eval" in changes:
        text += " Validation losses from now on are not compared with those before."
    reporter.write("caveat", text)


async def send_validation(startup: Startup, trainer: TrainerClient, batches: SftBatches) -> list[Group]:
    """Reports how the data is split, and sends the trainer the validation examples, which it also returns."""
    validation = batches.validation()
    size = len(batches.training_rows)
    epochs = startup.config.max_steps * startup.config.batch_size / size
    startup.reporter.stage(
        f"data ready: {size:,} examples for {epochs:.2g} passes. "
        f"{batches.held_out_count:,} are held out, and {len(validation):,} of those give the validation loss"
    )
    startup.reporter.status("waiting for the trainer")
    await trainer.send_validation(validation)
    return validation


def main(config: Config, launch: Launch, reporter: Reporter) -> None:
    run_with_trainer(dry_run if launch.dry_run else train, config, launch, reporter)


if __name__ == "__main__":
    run_service("orchestrator", main)
