"""Holds what differs between RL and supervised fine-tuning (SFT). The trainer chooses one mode as it starts."""

from typing import Protocol

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from rl_core import files
from rl_core.config import Config, Sampling
from rl_core.config.training import Loss
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import Metrics, ProbeSamples, Ready, TrainRollout, Validation
from rl_core.run.history import ExampleLoss
from rl_torch.offload import Offloader
from trainer.losses import LossBatch
from trainer.losses.objective import Objective
from trainer.losses.reload import LossReloader
from trainer.model.policy import Policy
from trainer.orchestrator_link import OrchestratorLink
from trainer.scoring import score_this_ranks_share
from trainer.weights.probe import Probe
from trainer.weights.publish import Publisher


class Mode(Protocol):
    """Says what the trainer's set-up and loop need from a kind of training."""

    objectives: list[Objective]  # of the latest step: one for each of the config's algorithms
    sampling: Sampling  # the temperature, top_p and top_k under which logprobs are computed
    max_sampled_tokens: int  # in one turn
    has_inference: bool  # whether servers wait for each new version

    def handshake(self, policy: Policy, publisher: Publisher, orchestrator: OrchestratorLink, base: Offloader) -> None:
        """Exchanges the messages that come before the first batch. The `base` is on the device at the start."""

    def objectives_for(self, step: int) -> list[Objective]: ...

    def validate(self, policy: Policy, step: int, budget: int) -> Metrics:
        """Returns the metrics that the trainer itself takes on held-out data."""


class RlMode:
    """Trains the configured loss on sampled rollouts, and publishes a version for inference after each step."""

    has_inference = True

    def __init__(self, config: Config, launch: Launch, reporter: Reporter) -> None:
        self._losses = [LossReloader(choice, config, launch, reporter) for choice in config.algorithms]
        self._first_version = launch.step
        self._reporter = reporter
        self.objectives = [loss.objective for loss in self._losses]
        self.sampling = config.sampling
        self.max_sampled_tokens = config.sampling.max_tokens

    def handshake(self, policy: Policy, publisher: Publisher, orchestrator: OrchestratorLink, base: Offloader) -> None:
        """Publishes the first version, and does the trainer's part of the weight-sync check."""
        probe = Probe(policy)
        with probe.applied():
            probe_weights = publisher.publish(self._first_version, "probe")
        first_weights = publisher.publish(self._first_version)
        base.leave_device()
        orchestrator.send(Ready(first_weights, probe_weights, tuple(loss.for_orchestrator() for loss in self._losses)))

        self._reporter.status("waiting for the server's samples of the probe")
        samples = orchestrator.receive(ProbeSamples)
        with base.on_device():
            scores = probe.score(samples)
        orchestrator.send(scores)

    def objectives_for(self, step: int) -> list[Objective]:
        self.objectives = [loss.objective_for(step) for loss in self._losses]
        return self.objectives

    def validate(self, policy: Policy, step: int, budget: int) -> Metrics:
        return {}  # in RL, the orchestrator runs the evals


def cross_entropy(batch: LossBatch) -> Tensor:
    return -batch.logprobs


class SftMode:
    """Trains cross-entropy on the assistant's tokens of given conversations. No inference server runs."""

    has_inference = False

    def __init__(self, config: Config, launch: Launch, reporter: Reporter) -> None:
        self._launch = launch
        self._reporter = reporter
        self._held_out: list[TrainRollout] = []
        self.objectives = [Objective(cross_entropy, Loss(), max_tokens=1)]
        self.sampling = Sampling()
        self.max_sampled_tokens = config.max_seq_len

    def handshake(self, policy: Policy, publisher: Publisher, orchestrator: OrchestratorLink, base: Offloader) -> None:
        """Receives the held-out examples. A new run also reports their loss before training."""
        self._reporter.status("waiting for the data")
        self._held_out = orchestrator.receive(Validation).examples
        if self._held_out and self._launch.step == 0:
            loss = self._held_out_loss(policy, 0, self._launch.sizes.micro_batch_tokens)
            self._reporter.stage(f"validation loss before training: {loss:.4f}")

    def objectives_for(self, step: int) -> list[Objective]:
        return self.objectives

    def validate(self, policy: Policy, step: int, budget: int) -> Metrics:
        self._reporter.status(f"validating step {step}")
        return {"val/loss": self._held_out_loss(policy, step, budget)}

    def _held_out_loss(self, policy: Policy, step: int, budget: int) -> float:
        """Returns the mean cross-entropy over the assistant's tokens, and records each example's."""
        by_example = score_this_ranks_share(policy, self._held_out, self.sampling, budget)
        tokens = [example.sampled_tokens for example in self._held_out]
        totals = torch.stack([-logprobs.sum() for logprobs in by_example]).double()
        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            self._record_losses(step, list(map(ExampleLoss, totals.tolist(), tokens)))
        return totals.sum().item() / sum(tokens)

    def _record_losses(self, step: int, losses: list[ExampleLoss]) -> None:
        """From these, the launcher tells whether one step beats another beyond noise."""
        folder = self._launch.folder
        folder.validation.mkdir(exist_ok=True)
        files.replace_file(folder.validation_file(step), msgspec.json.Encoder().encode_lines(losses))
