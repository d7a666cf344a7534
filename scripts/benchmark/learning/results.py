"""The results are a file with one JSON row for each run, so that a measurement can stop and go on later."""

import json
import re
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmark.learning.arms import FIXED_RATES

DEFAULT_FILE = Path(__file__).with_name("results.jsonl")


class Results:
    def __init__(self, file):
        self._file = Path(file)
        self.rows = [json.loads(line) for line in self._file.read_text().splitlines()] if self._file.exists() else []

    def add(self, row):
        row = row | {"cpu": _this_cpu()}
        self.rows.append(row)
        with self._file.open("a") as file:
            print(json.dumps(row), file=file)

    def runs(self, task, arm):
        return [row for row in self.rows if (row["task"], row["arm"]) == (task, arm)]

    def runs_for_axis(self, task, arm, axis):
        """Tokens compare between CPUs, but seconds do not. So those come only from the CPU of the newest run."""
        return [run for run in self.runs(task, arm) if axis == "tokens" or run["cpu"] == self.rows[-1]["cpu"]]

    def has(self, task, arm, seed=0):
        return any(run["seed"] == seed for run in self.runs(task, arm))

    def arms(self, task):
        return list(dict.fromkeys(row["arm"] for row in self.rows if row["task"] == task and "curve" in row))

    def base_reward(self, task, arm):
        """Returns the reward of the arm's model before training."""
        return self.final_reward(task, base_arm(arm))

    def final_reward(self, task, arm):
        """Returns the final adapter's reward in plain transformers + PEFT, as the mean over the seeds."""
        return fmean(run["plain"] for run in self.runs(task, arm))

    def best_baseline(self, task):
        """Returns the fixed rate's arm with the highest final reward, or None if none has run."""
        measured = [arm for arm in FIXED_RATES if self.runs(task, arm)]
        return max(measured, key=lambda arm: self.final_reward(task, arm), default=None)

    def mean_curve(self, task, arm, axis):
        """Returns the "tokens" or the "seconds" of each point, and its reward. Both are means over the seeds."""
        curves = [run["curve"] for run in self.runs_for_axis(task, arm, axis)]
        points = [(0, self.base_reward(task, arm))]
        for number in range(max(map(len, curves), default=0)):
            # A run that has stopped early stays at its last point.
            of_each_seed = [curve[min(number, len(curve) - 1)] for curve in curves]
            points.append([fmean(point[key] for point in of_each_seed) for key in (axis, "reward")])
        return np.array(points).T

    def cost_to_reach(self, task, arm, reward, axis):
        """Returns where the mean curve, drawn with straight lines, first reaches the reward. If it never does, None."""
        costs, rewards = self.mean_curve(task, arm, axis)
        for number in range(1, len(costs)):
            if rewards[number] >= reward:
                segment = slice(number - 1, number + 1)
                return float(np.interp(reward, rewards[segment], costs[segment]))
        return None

    def has_collapsed(self, run):
        """Tells whether a run ends below the base model, or has lost over half of what it had gained."""
        base = self.base_reward(run["task"], run["arm"])
        gains = [point["reward"] - base for point in run["curve"]]
        return gains[-1] < max(0, max(gains) / 2)


def base_arm(arm):
    """Another model, or one in 4 bits, has its own reward before training."""
    return arm.replace("defaults", "base") if arm.startswith("defaults, ") else "base"


def _this_cpu():
    fields = dict(re.findall(r"^(model name|cpu family)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return f"{fields.get('model name')}, family {fields.get('cpu family')}"
