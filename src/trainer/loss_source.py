"""Which loss trains each step. With `loss.live`, every rank takes up a saved edit that passes the check."""

import torch.distributed as dist

from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.events import Reporter
from rl_core.functions import Source
from rl_core.run_folder import RunFolder
from trainer import ranks
from trainer.lab.check import check
from trainer.objective import Objective


class LossSource:
    def __init__(self, config: Config, folder: RunFolder, reporter: Reporter) -> None:
        self._config, self._folder, self._reporter = config, folder, reporter
        self._source = Source.find("loss", config.loss.name)
        self._text = ranks.gather(self._source.read())[0]
        self.objective, faults = self._load()
        if faults:  # an experiment may break a rule on purpose
            reporter.write("caveat", f"the loss fails `rl loss check`, so training may be wrong.\n{faults}")
        self._record(1)

    def for_step(self, step: int) -> Objective:
        if self._config.loss.live and (text := ranks.gather(self._read())[0]) not in ("", self._text):
            self._text = text
            try:
                objective, faults = self._load()
                if objective.declared.advantage != self.objective.declared.advantage:
                    faults = faults or "It declares another advantage, which cannot change during a run."
            except InputError as error:
                faults = str(error)
            if faults := next(filter(None, ranks.gather(faults)), ""):
                self._reporter.write(
                    "warning", f"step {step}: the edited loss is refused, and the old one goes on.\n{faults}"
                )
            else:
                self.objective = objective
                self._record(step)
                self._reporter.stage(f"the edited loss trains from step {step} on")
        return self.objective

    def _read(self) -> str:
        try:
            return self._source.read()
        except InputError:  # an editor may be replacing it
            return ""

    def _load(self) -> tuple[Objective, str]:
        function, settings = self._source.load(self._text), self._config.loss
        faults = "\n".join(fault for fault in check(function, settings.args).values() if fault)
        return Objective(function, settings, self._config.sampling.max_tokens), faults

    def _record(self, step: int) -> None:
        if dist.get_rank() == 0:
            self._folder.save_source("loss", step, self._text)
