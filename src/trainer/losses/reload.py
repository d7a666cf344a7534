"""Decides which loss trains each step. With `loss.live`, every rank takes up a saved edit that passes the check."""

import torch.distributed as dist

from rl_core.algorithm.declaration import TEACHER_NEEDS
from rl_core.config import Config
from rl_core.config.algorithms import AlgorithmChoice
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.messages import LoadedLoss
from rl_core.plugins import PluginSource
from trainer import distributed
from trainer.losses.check import RUNS, check
from trainer.losses.objective import Objective


class LossReloader:
    """Loads the loss from its source, and records in the run folder each text that has trained a step."""

    def __init__(self, choice: AlgorithmChoice, config: Config, launch: Launch, reporter: Reporter) -> None:
        self._choice = choice
        self._max_tokens = config.sampling.max_tokens
        self._folder = launch.folder
        self._reporter = reporter
        self._source = PluginSource.find("loss", choice.loss.name)
        self._text = _of_rank_zero(launch.saved_source(choice.source_name("loss")) or self._source.read())

        first_step = launch.step + 1
        self.objective, self._faults = self._load(first_step)
        if self._faults:  # an experiment may break a rule on purpose
            faults = "\n".join(self._faults.values())
            reporter.write("caveat", f"the loss fails `rl loss check`, so training may be wrong.\n{faults}")
        self._record(first_step)

    def for_orchestrator(self) -> LoadedLoss:
        declared = self.objective.declared
        return LoadedLoss(declared.advantage_name, self._text if declared.concerns_orchestrator else "")

    def objective_for(self, step: int) -> Objective:
        if self._choice.loss.live:
            text = _of_rank_zero(self._read_if_there())
            if text and text != self._text:
                self._text = text
                self._try_edit(step)
        return self.objective

    def _try_edit(self, step: int) -> None:
        """Takes up the edited text, unless some rank finds a fault in it that the loss in use does not have."""
        try:
            objective, faults = self._load(step)
            reasons = [fault for rule, fault in faults.items() if rule == RUNS or rule not in self._faults]
            if _orchestrators_part(objective) != _orchestrators_part(self.objective):
                reasons.append(
                    "It declares another advantage, annotate, on_environment or use of a teacher. "
                    "To change those, stop the run and resume it."
                )
        except InputError as error:
            reasons = [str(error)]

        refusals = [refusal for refusal in distributed.gather("\n".join(reasons)) if refusal]
        if refusals:
            text = f"step {step}: the edited loss is refused, and the old one goes on.\n{refusals[0]}"
            self._reporter.write("warning", text)
            return
        objective.state = self.objective.state
        self.objective = objective
        self._faults = faults
        self._record(step, is_edit=True)

    def _read_if_there(self) -> str:
        try:
            return self._source.read()
        except InputError:  # an editor may be replacing it
            return ""

    def _load(self, step: int) -> tuple[Objective, dict[str, str]]:
        """Returns the objective, and the rules that it breaks. The check gets a copy, since a loss may keep state."""
        settings = self._choice.loss
        findings = check(self._source.load(self._text), settings.args, step)
        faults = {rule: fault for rule, fault in findings.items() if fault}
        return Objective(self._source.load(self._text), settings, self._max_tokens, self._choice.label), faults

    def _record(self, step: int, is_edit: bool = False) -> None:
        if dist.get_rank() > 0:
            return
        is_new_text = self._folder.save_source(self._choice.source_name("loss"), step, self._text)
        title = f"loss {self._choice.loss.name}"
        if self._choice.label:
            title += f' of env "{self._choice.label}"'
        if is_new_text and step > 1:
            title += f" has new source code from step {step} on"
        if is_edit and self.objective.declared.concerns_orchestrator:
            title += ", but its annotate and its advantage stay as they were until a resume"
        self._reporter.stage(f"{title}: {self.objective.describe(self._choice.advantage.name)}")


def _orchestrators_part(objective: Objective) -> tuple[object, ...]:
    """Returns what the orchestrator has taken from a loss's file as it started. It does not load that file again."""
    declared = objective.declared
    hooks = bool(declared.annotate), bool(declared.on_environment)
    return declared.advantage_name, hooks, declared.needs & TEACHER_NEEDS, declared.needs_reward


def _of_rank_zero(text: str) -> str:
    """Ranks may read a file at different moments, and all must use the same text."""
    return distributed.gather(text)[0]
