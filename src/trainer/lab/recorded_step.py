"""Loads one step of a run, and builds the losses and the advantages with which `rl loss replay` tries it."""

import sys
import tomllib
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from math import isclose

import msgspec
import torch

from rl_core import files
from rl_core.algorithm.advantage import Estimator
from rl_core.config import Config
from rl_core.config.algorithms import AlgorithmChoice
from rl_core.errors import InputError
from rl_core.messages import Batch, Group, Rollout, TrainBatch
from rl_core.plugins import PluginSource, bind
from rl_core.run import history
from rl_core.run.folder import RunFolder
from trainer.lab.loss_names import parse_loss
from trainer.lab.requests import TRAINED
from trainer.losses.objective import Objective
from trainer.tokens.batch import TokenBatch, advantages_of
from trainer.tokens.record import load_step


class RecordedStep:
    """One step of a run. It builds losses as that run would have, and says where a replay departs from the record."""

    def __init__(self, folder: RunFolder, step: int | None) -> None:
        if not folder.is_run:
            raise InputError(f"{folder.path} is not a run folder: it has no run.json.")
        self._folder = folder
        self.config = Config.model_validate(tomllib.loads(folder.config.read_text(encoding="utf-8")))
        self.tokens = load_step(folder.tokens, step)
        if self.tokens.algorithms.max() >= len(self.config.algorithms):
            raise InputError(f"step {self.tokens.step} had other [[env]] tables than the run has now.")

    def tokens_with(self, advantage: str) -> TokenBatch:
        """Returns the step's tokens with the advantages that this function gives to the step's groups."""
        if advantage == TRAINED:
            return self.tokens
        name, args = parse_loss(advantage)
        source = PluginSource.find("advantage", name)
        groups = self._groups()
        Estimator(name, bind("advantage", source.load(source.read()), args, inputs=("groups",))).assign(groups)
        advantages = advantages_of(TrainBatch.of(Batch(self.tokens.step, groups)).rollouts)
        return replace(self.tokens, per_token=self.tokens.per_token | {"advantages": advantages})

    def objectives(self, loss: str, tokens: TokenBatch) -> list[Objective]:
        """Returns what the run would have had with this loss in every environment, and its other settings unchanged."""
        objectives = [self._objective(loss, choice) for choice in self.config.algorithms]
        for number, objective in enumerate(objectives):
            objective.state = tokens.states.get(objective.label, {})
            has_its_state = loss == TRAINED and tokens is self.tokens
            if objective.declared.before_step and not has_its_state and (whole_batch := tokens.whole_batch(number)):
                objective.run_hook("before_step", whole_batch)
        return objectives

    def compare_with_log(self, replayed_loss: float) -> list[str]:
        """Returns a warning if the run logged another value for the step's own loss."""
        warnings = []
        for row in history.steps(self._folder):
            if row["step"] != self.tokens.step or row["loss"] is None:
                continue
            if not isclose(row["loss"], replayed_loss, rel_tol=1e-3, abs_tol=1e-6):
                warnings.append(
                    f"the run logged {row['loss']:.6g}. "
                    "The loss keeps state of its own or is random, or a file that it imports has changed."
                )
        return warnings

    def compare_advantages(self, objectives: list[Objective]) -> list[str]:
        """Returns a warning if an objective would train on other advantages than those that were recorded."""
        for choice, objective in zip(self.config.algorithms, objectives, strict=True):
            if choice.advantage.name:  # the config then chooses them, whatever the loss declares
                continue
            with suppress(InputError):  # the run's own loss may no longer load
                recorded = self._objective(TRAINED, choice).declared.advantage_name
                wanted = objective.declared.advantage_name
                if wanted != recorded:
                    return [f'it would train on "{wanted}" advantages, but "{recorded}" ones were recorded.']
        return []

    def _objective(self, loss: str, choice: AlgorithmChoice) -> Objective:
        name, args = parse_loss(loss)
        source = self._trained_source(choice) if name == TRAINED else PluginSource.find("loss", name)
        if name in (TRAINED, choice.loss.name):
            args = choice.loss.args | args
        settings = choice.loss.model_copy(update={"args": args})
        return Objective(source.load(source.read()), settings, self.config.sampling.max_tokens, choice.label)

    def _trained_source(self, choice: AlgorithmChoice) -> PluginSource:
        """Returns the run's copy of the loss's file, as it was in this step."""
        _, _, function_name = choice.loss.name.rpartition(":")
        path = self._folder.source_at(choice.source_name("loss"), self.tokens.step)
        source = PluginSource("loss", path, function_name)
        with suppress(InputError):  # the original's neighbours may be gone, and are not always needed
            original = PluginSource.find("loss", choice.loss.name)
            source = replace(source, package=original.package)
            sys.path.append(str(original.path.parent))
        return source

    def _groups(self) -> list[Group]:
        """Reads the step's groups. Any that dynamic sampling has replaced come after them in the file."""
        path = self._folder.rollouts / f"step_{self.tokens.step}.jsonl"
        rows = list(files.read_rows(path))[: len(self.tokens.lengths)]
        groups = []
        for _, rows_of_group in groupby(rows, key=lambda row: row["group"]):
            own_rows = list(rows_of_group)
            first = own_rows[0]
            rollouts = msgspec.convert(own_rows, list[Rollout])
            groups.append(Group(first["env"], first["example_id"], rollouts, answer=first.get("answer", "")))
        lengths = [rollout.sampled_tokens for group in groups for rollout in group.rollouts]
        if not torch.equal(torch.tensor(lengths, dtype=torch.long), self.tokens.lengths):
            raise InputError(f"another advantage needs the step's rollouts, but {path} is missing or damaged.")
        return groups
