"""Made-up groups of a labelling task, and a run of the health monitor on them. No model takes part."""

import random
from pathlib import Path

from orchestrator.metrics.batch_metrics import batch_metrics
from orchestrator.metrics.env_facts import EnvFacts
from orchestrator.metrics.health.env_history import EnvHistory
from orchestrator.metrics.health.monitor import HealthMonitor, flat_step_limit
from rl_core.events import WARNING_KINDS, Reporter, decode_events
from rl_core.messages import Batch, Group, Rollout, Turn

LABELS = ["music", "weather", "booking", "rating", "search", "cinema"]
TURN = Turn([1, 2], [3], [-1.0], "stop", 0)


def labelled_group(answer, replies, question="Which?"):
    """A reply earns 1 if it is the answer. One that ends in "..." was cut off."""
    prompt = [{"role": "user", "content": question}]
    rollouts = []
    for reply in replies:
        completion = [{"role": "assistant", "content": reply.removesuffix("...")}]
        is_cut = reply.endswith("...")
        rollouts.append(Rollout([TURN], float(reply == answer), truncated=is_cut, prompt=prompt, completion=completion))
    return Group("task", 0, rollouts, answer=answer)


def right_with(chance, labels=LABELS):
    """Returns a model that is right with this mean chance. It finds some examples far harder than others."""

    def model(rng, answer, count):
        own_chance = rng.betavariate(chance, 1 - chance) if 0 < chance < 1 else chance
        others = [label for label in labels if label != answer]
        return [answer if rng.random() < own_chance else rng.choice(others) for _ in range(count)]

    return model


def only(*replies):
    """Returns a model that picks among these replies, whatever the example."""
    return lambda rng, answer, count: rng.choices(replies, k=count)


class ScriptedRun:
    """Feeds the health monitor the batches of whichever model it is given, after a baseline of the first."""

    def __init__(self, folder, model, batch_size=16, group_size=4, seed=0, labels=LABELS, hides_answers=False):
        self._rng = random.Random(seed)
        self._labels = labels
        self._hides_answers = hides_answers
        self._group_size = group_size
        self._groups_per_batch = batch_size // group_size
        self._events = Path(folder, "events.jsonl")
        self._events.write_bytes(b"")
        self.step = 0
        history = EnvHistory("task", EnvFacts(), (0.0, 1.0))
        history.add_baseline(self.sample(model, 8))
        limit = flat_step_limit(None, self._groups_per_batch)
        self.monitor = HealthMonitor(limit, [history], Reporter(self._events, "orchestrator"))

    def sample(self, model, count):
        groups = []
        for answer in self._rng.choices(self._labels, k=count):
            groups.append(labelled_group(answer, model(self._rng, answer, self._group_size)))
            if self._hides_answers:
                groups[-1].answer = ""
        return groups

    def train(self, model, steps=1, **metrics):
        """Runs that many steps, unless the monitor stops the run. `metrics` replace those of a healthy step."""
        for _ in range(steps):
            if self.monitor.has_no_signal:
                return
            self.step += 1
            batch = Batch(self.step, self.sample(model, self._groups_per_batch))
            healthy = {"grad_norm": 1.0, "learning_rate": 3e-4, "staleness/max": 1, "mismatch_kl": 0.01}
            self.monitor.note_batch(batch, [], {})
            self.monitor.note_step({"step": self.step, **batch_metrics(batch, [], False), **healthy, **metrics})

    @property
    def warnings(self):
        return [event.text for event in self._said() if event.kind in WARNING_KINDS]

    @property
    def notes(self):
        return [event.text for event in self._said() if event.kind == "stage"]

    def _said(self):
        return decode_events(self._events.read_bytes().splitlines())
