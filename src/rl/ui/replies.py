"""Sets the base model's replies beside the trained model's: for a typed prompt, and for the eval examples."""

import threading
from statistics import fmean
from typing import Any

from rl.models.find_weights import weights_of_run
from rl.trying.serve import Subject, config_for
from rl.trying.session import TRAINED, Answer, Session
from rl_core.errors import RunError
from rl_core.run import history
from rl_core.run.folder import RunFolder

SHOWN_EXAMPLES = 10
IDLE_SECONDS = 120  # after which a loaded model leaves the devices to the jobs


class LoadedModel:
    """Keeps one model loaded for a while after its last question."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._key: object = None
        self._timer = threading.Timer(0, self.close)

    def ask_both(self, folder: RunFolder, prompt: str) -> dict[str, Answer]:
        weights = weights_of_run(folder)
        config = folder.read_config()
        key = (weights, weights.stat().st_mtime_ns)
        subject = Subject(str(weights), folder)
        trained = self._ask(subject, key, prompt)
        if config.lora.enabled:
            base = self._ask(subject, key, prompt, "base")
        else:
            base = self._ask(Subject(config.model, folder), (folder.path, config.model), prompt)
        return {"base": base, "trained": trained}

    def close(self) -> None:
        with self._lock:
            self._unload()

    def _ask(self, subject: Subject, key: object, prompt: str, model: str = TRAINED) -> Answer:
        with self._lock:
            self._timer.cancel()
            if not self._session or key != self._key or self._session.has_ended:
                self._unload()
                self._session, self._key = Session(subject, config_for(subject, "", [])), key
            try:
                return self._session.ask([{"role": "user", "content": prompt}], model)
            except RunError:
                self._unload()
                raise
            finally:
                self._timer = threading.Timer(IDLE_SECONDS, self.close)
                self._timer.daemon = True
                self._timer.start()

    def _unload(self) -> None:
        if self._session:
            self._session.close()
        self._session = None


def most_changed(folder: RunFolder) -> list[dict[str, Any]]:
    """Returns the eval examples whose reward has changed most, either way, from before training to the last eval."""
    records = history.evals(folder)
    changes: list[dict[str, Any]] = []
    for last in {record.env: record for record in records if record.step > 0}.values():
        first = next(
            (each for each in records if each.step == 0 and each.env == last.env and each.is_same_test(last)), None
        )
        if not first:
            continue
        before = history.eval_rollouts_by_example(folder, first)
        after = history.eval_rollouts_by_example(folder, last)
        for example in sorted(before.keys() & after.keys()):
            change = fmean(row["reward"] for row in after[example]) - fmean(row["reward"] for row in before[example])
            if change:
                changes.append(
                    {"change": change, "step": last.step, "before": before[example][0], "after": after[example][0]}
                )
    return sorted(changes, key=lambda each: -abs(each["change"]))[:SHOWN_EXAMPLES]
