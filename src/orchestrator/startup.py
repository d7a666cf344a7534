"""This module holds the set-up that the orchestrator's programs share: RL, SFT, `rl eval`, `rl serve` and `rl gepa`."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from orchestrator.chat.template import ChatTemplate, import_transformers_without_torch
from orchestrator.envs.pool import EnvPool, start_workers
from orchestrator.generation.router import Router
from orchestrator.generation.sampler import Sampler
from orchestrator.generation.serving import WeightServing
from orchestrator.generation.versions import Versions
from orchestrator.metrics.wandb_logger import WandbLogger
from orchestrator.signals import Signals
from orchestrator.trainer_client import TrainerClient
from rl_core.config import Config, Env
from rl_core.events import Reporter
from rl_core.images.store import ImageStore
from rl_core.launch import Launch
from rl_core.stacks import print_stacks_on_request


@dataclass
class Startup:
    """Starts the parts that a program asks for. `stack` closes them, in reverse order, when the program ends."""

    config: Config
    launch: Launch
    reporter: Reporter
    stack: AsyncExitStack

    def load_chat_template(self) -> ChatTemplate:
        launch = self.launch
        return ChatTemplate(launch.model_dir, self.config.trust_remote_code, launch.setup, self.images)

    @property
    def images(self) -> ImageStore:
        return ImageStore(self.launch.folder.images)

    def start_wandb(self) -> WandbLogger | None:
        """Returns None if the config has no [wandb] table."""
        if not self.config.wandb:
            return None
        wandb = WandbLogger(self.config.wandb, self.config, self.launch.folder, self.reporter)
        self.stack.enter_context(wandb)
        self.reporter.stage(f"logging to W&B: {wandb.location}")
        return wandb

    async def connect_router(self, serving: WeightServing) -> Router:
        """Returns at once. The servers may still be starting."""
        router = Router(Versions(self.launch.folder.weights, serving), self.reporter)
        await self.stack.enter_async_context(router.connected(self.launch.server_finder()))
        return router

    async def start_environments(self, training: Sequence[Env]) -> EnvPool:
        """Starts a worker for each of these environments and for the evaluated ones, and waits until all are loaded."""
        return await self.stack.enter_async_context(start_workers(self.config, training, self.launch, self.reporter))

    def new_sampler(self, router: Router, chat: ChatTemplate) -> Sampler:
        config = self.config
        return Sampler(router, chat, self.reporter, config.sampling, config.max_seq_len, config.seed)


def import_transformers(launch: Launch) -> None:
    """Leaves torch out, unless an image processor needs it."""
    setups = [launch.setup, launch.teacher.setup] if launch.teacher else [launch.setup]
    if not any(setup.sees_images for setup in setups):
        import_transformers_without_torch()


def run_with_trainer(
    program: Callable[[Startup, TrainerClient], Awaitable[None]], config: Config, launch: Launch, reporter: Reporter
) -> None:
    """Runs a program that talks to the trainer, until it is done or a signal ends it."""

    async def run() -> None:
        trainer = TrainerClient(launch, Signals(), reporter)
        async with AsyncExitStack() as stack:
            await program(Startup(config, launch, reporter, stack), trainer)

    import_transformers(launch)
    with suppress(asyncio.CancelledError):  # a signal has ended it
        asyncio.run(run())


def without_trainer(program: Callable[[Startup], Awaitable[None]]) -> Callable[[Config, Launch, Reporter], None]:
    """Returns the main function of a program that trains nothing."""

    async def run(config: Config, launch: Launch, reporter: Reporter) -> None:
        # There is nothing to save, so SIGTERM ends it as SIGINT does.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signal.raise_signal, signal.SIGINT)
        print_stacks_on_request()
        async with AsyncExitStack() as stack:
            await program(Startup(config, launch, reporter, stack))

    return lambda config, launch, reporter: asyncio.run(run(config, launch, reporter))
