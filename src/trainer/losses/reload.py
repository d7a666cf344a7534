"""Which loss trains each step. With `loss.live`, every rank takes up a saved edit that passes the check."""

import torch.distributed as dist

from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.launch import Launch
from rl_core.plugins import PluginSource
from trainer import distributed
from trainer.losses.check import RUNS, check
from trainer.losses.objective import Objective


class LossReloader:
    def __init__(self, config: Config, launch: Launch, reporter: Reporter) -> None:
        self._config, self._folder, self._reporter = config, launch.folder, reporter
        self._source = PluginSource.find("loss", config.loss.name)
        self._text = distributed.gather(launch.saved_source("loss") or self._source.read())[0]
        self.objective, self._faults = self._load(launch.step + 1)
        if self._faults:  # an experiment may break a rule on purpose
            faults = "\n".join(self._faults.values())
            reporter.write("caveat", f"the loss fails `rl loss check`, so training may be wrong.\n{faults}")
        self._record(launch.step + 1)

    def for_step(self, step: int) -> Objective:
        if self._config.loss.live and (text := distributed.gather(self._read())[0]) not in ("", self._text):
            self._text = text
            try:
                objective, faults = self._load(step)
                reasons = [fault for rule, fault in faults.items() if rule == RUNS or rule not in self._faults]
                if objective.declared.advantage != self.objective.declared.advantage:
                    reasons.append("It declares another advantage, which cannot change during a run.")
            except InputError as error:
                reasons = [str(error)]
            if why := next(filter(None, distributed.gather("\n".join(reasons))), ""):
                self._reporter.write(
                    "warning", f"step {step}: the edited loss is refused, and the old one goes on.\n{why}"
                )
            else:
                self.objective, self._faults = objective, faults
                self._record(step)
        return self.objective

    def _read(self) -> str:
        try:
            return self._source.read()
        except InputError:  # an editor may be replacing it
            return ""

    def _load(self, step: int) -> tuple[Objective, dict[str, str]]:
        """The check gets a copy of its own, since a loss may keep state."""
        settings, load = self._config.loss, self._source.load
        faults = {rule: fault for rule, fault in check(load(self._text), settings.args, step).items() if fault}
        return Objective(load(self._text), settings, self._config.sampling.max_tokens), faults

    def _record(self, step: int) -> None:
        edited = dist.get_rank() == 0 and self._folder.save_source("loss", step, self._text) and step > 1
        title = f"the edited loss trains from step {step} on" if edited else f"loss {self._config.loss.name}"
        self._reporter.stage(f"{title}: {self.objective.describe(self._config.advantage.name)}")
