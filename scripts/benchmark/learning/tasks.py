"""These are the four tasks. Their prompts were chosen so that SmolLM2-135M-Instruct starts in the learnable range."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmark.learning import scorers

ENVIRONMENTS = str(Path(__file__).with_name("environments.py"))
MAX_SLOTS = 2  # requests with more have long replies, which a CPU samples slowly


@dataclass
class Task:
    env: dict  # an [[env]] table
    max_tokens: int
    rollouts: int  # that a run with plain groups samples
    score: Callable[[list[str], dict], float]

    def examples(self):
        """Returns the training and the held-out examples, with the very prompts that a run gets."""
        from benchmark.learning import environments  # late: a report needs no verifiers
        from rl_envs import dataset

        module = dataset if self.env["id"] == "dataset" else environments
        environment = module.load_environment(**self.env["args"])
        return list(environment.get_dataset()), list(environment.get_eval_dataset())


def intents(data_dir, folder):
    """The model routes a request to one of Snips' seven intents."""

    def to_rows(requests):
        return [{"prompt": request["text"], "answer": request["intent"]} for request in requests]

    files = _write_snips(data_dir, folder, to_rows, eval_examples=200)
    args = files | {"few_shot": 7, "rewards": {"choice": 1}}
    return Task({"id": "dataset", "args": args}, max_tokens=8, rollouts=4096, score=scorers.label)


def slots(data_dir, folder):
    """The model is given a Snips request and the names of its slots, and writes their values as JSON."""

    def to_rows(requests):
        rows = []
        for request in requests:
            values = request["slots"]
            if 1 <= len(values) <= MAX_SLOTS:
                prompt = f"{request['text']}\nFields: {', '.join(sorted(values))}"
                rows.append({"prompt": prompt, "answer": json.dumps(values, sort_keys=True, ensure_ascii=False)})
        return rows

    files = _write_snips(data_dir, folder, to_rows, eval_examples=120)
    args = files | {"few_shot": 3, "rewards": {"json": 1}, "system_prompt": "Extract the fields as JSON."}
    return Task({"id": "dataset", "args": args}, max_tokens=32, rollouts=2048, score=scorers.fields)


def svamp(data_dir, folder):
    """The model writes the calculation that solves a word problem."""
    args = {"task": "svamp", "data_dir": str(data_dir)}
    return Task({"id": ENVIRONMENTS, "args": args}, max_tokens=14, rollouts=2048, score=scorers.calculation)


def sort(data_dir, folder):
    """This is the bundled `alphabet-sort`, with two turns and its worked example."""
    return Task(
        {"id": ENVIRONMENTS, "args": {"task": "sort"}}, max_tokens=24, rollouts=1536, score=scorers.sorted_lists
    )


TASKS = {"intents": intents, "slots": slots, "svamp": svamp, "sort": sort}


def _write_snips(data_dir, folder, to_rows, eval_examples):
    """Writes a training and an eval table, and returns the `dataset` args that name them."""

    def read(name):
        return to_rows([json.loads(line) for line in Path(data_dir, "snips", name).read_text().splitlines()])

    tables = {"path": read("train.jsonl"), "eval_path": random.Random(0).sample(read("test.jsonl"), eval_examples)}
    files = {}
    for arg, rows in tables.items():
        file = Path(folder, f"{arg}.jsonl")
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        files[arg] = str(file)
    return files
