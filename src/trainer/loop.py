"""The trainer's loop is the same on every rank.

It waits only for the next batch. The orchestrator sends one when enough groups have finished.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rl_core.config import Config
from rl_core.events import Reporter
from rl_core.messages import TrainBatch
from rl_torch.cores import Cores
from rl_torch.offload import Offloader
from trainer import distributed
from trainer.gradient import accumulate_gradient
from trainer.learning_rate.stated import LearningRate
from trainer.losses.objective import Objective
from trainer.model.policy import Policy
from trainer.modes import Mode
from trainer.oom import OomBackoff
from trainer.optimizers.updater import Updater
from trainer.orchestrator_link import OrchestratorLink
from trainer.step_hooks import StepHooks
from trainer.step_metrics import StepMeter
from trainer.tokens.batch import TokenBatch
from trainer.weights.publish import Publisher


@dataclass
class Trainer:
    """Holds the parts that `__main__.py` has set up, and trains with them."""

    config: Config
    mode: Mode  # RL or SFT
    policy: Policy
    optimizer: Updater
    learning_rate: LearningRate  # stated, or "auto"
    backoff: OomBackoff  # knows how large a micro-batch may be
    orchestrator: OrchestratorLink
    publisher: Publisher
    meter: StepMeter
    cores: Cores
    base: Offloader  # the frozen weights, which leave the device between steps if the services take turns
    reporter: Reporter
    step: int  # the latest that has begun
    saved_step: int

    def run(self) -> None:
        """Trains on each batch that the orchestrator sends, until it says to finish."""
        config = self.config
        while batch := self._wait_for_batch():
            with self._working_on(batch.step):
                objectives = self.mode.objectives_for(batch.step)  # one, unless an environment has its own
                hooks = StepHooks(self.policy, self.backoff, self.mode.sampling, objectives)
                tokens = hooks.before_step(batch)  # the first update adds the old logprobs, and later ones reuse them
                rate = self.learning_rate.begin_step(batch.step)

                grad_norms = []
                for _ in range(config.optimizer.updates_per_step):
                    self._accumulate_gradient(batch, tokens, objectives)
                    with self.meter.timing_optimizer():
                        grad_norms.append(self.optimizer.update(rate))
                metrics = self.learning_rate.end_step(batch)  # "auto" measures the update, and resizes it
                metrics |= hooks.after_step(tokens)

                self.meter.check_gradient(tokens, grad_norms)
                metrics |= self.meter.metrics(tokens, grad_norms)
                if batch.validate:
                    metrics |= self.mode.validate(self.policy, batch.step, self.backoff.budget)
            self.publisher.publish_step(tokens, metrics)  # writes version `step`, and tells the orchestrator

            if batch.checkpoint:
                self._save_checkpoint()
        self._finish()

    def _wait_for_batch(self) -> TrainBatch | None:
        """Returns None when the orchestrator says to finish."""
        self.reporter.status(f"waiting for batch {self.step + 1} from the orchestrator")
        self.meter.start_waiting()
        return self.orchestrator.receive_batch(meanwhile=self.publisher.raise_if_failed)

    @contextmanager
    def _working_on(self, step: int) -> Iterator[None]:
        """Seeds the step and starts its clock. It takes back what inference may have had: CPU cores, or the GPU."""
        self.step = step
        distributed.seed_step(self.config.seed, step)
        with self.cores.working():
            self.meter.start_step()
            with self.base.on_device():
                yield

    def _accumulate_gradient(self, batch: TrainBatch, tokens: TokenBatch, objectives: list[Objective]) -> None:
        """Leaves the batch's gradient in `.grad`. If memory runs out, it starts again with smaller micro-batches."""

        def with_budget(budget: int) -> None:
            sampling = self.mode.sampling
            accumulate_gradient(self.policy, batch, tokens, objectives, sampling, budget, self.reporter.status)

        self.backoff.run(with_budget)

    def _save_checkpoint(self) -> None:
        self.reporter.status(f"saving step {self.step}")
        states = {objective.label: objective.state for objective in self.mode.objectives}
        self.publisher.save_checkpoint(self.step, self.optimizer, self.learning_rate.peak, states)
        self.saved_step = self.step

    def _finish(self) -> None:
        if self.saved_step < self.step:
            self._save_checkpoint()
        self.publisher.finish()
        self.orchestrator.close()
