"""Tercet loads this file as an environment, for the two tasks that the `dataset` environment cannot score."""

import json
import re
import runpy
import zlib
from pathlib import Path

import verifiers as vf
from datasets import Dataset

from rl_envs import alphabet_sort

SORT_EVAL_EXAMPLES = 80
STORY_CHARACTERS = 40  # SVAMP's variations of one story begin with the same words
ONE_STORY_IN = 3  # is held out
WORKED_EXAMPLES = {
    "Tom has 9 pens and loses 2. How many are left?": "9 - 2",
    "Ann has 3 cats and 5 dogs. How many pets does she have?": "3 + 5",
    "12 cakes are shared by 4 boys. How many does each get?": "12 / 4",
    "There are 6 bags of 7 nuts. How many nuts are there?": "6 * 7",
}


def load_environment(task, data_dir=""):
    return _svamp(Path(data_dir, "svamp/all.jsonl")) if task == "svamp" else _sort()


def _sort():
    environment = alphabet_sort.load_environment(min_turns=2, max_turns=2, worked_example=True)
    environment.eval_dataset = environment.get_eval_dataset().select(range(SORT_EVAL_EXAMPLES))
    return environment


def _svamp(path):
    """Only the problems with two numbers and one operation are used. The others are beyond a model of this size."""
    preamble = [{"role": "system", "content": "Reply with the calculation only."}]
    for question, reply in WORKED_EXAMPLES.items():
        preamble += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]

    train, held_out = [], []
    for line in path.read_text().splitlines():
        row = json.loads(line)
        question = {"role": "user", "content": f"{row['body'].removesuffix('.')}. {row['question']}"}
        if len(re.findall(r"\d+", question["content"])) != 2 or len(re.findall(r"[-+*/]", row["equation"])) != 1:
            continue
        story = " ".join(sorted(set(re.findall("[a-z]{4,}", row["body"][:STORY_CHARACTERS].lower()))))
        split = train if zlib.crc32(story.encode()) % ONE_STORY_IN else held_out
        split.append({"prompt": [*preamble, question], "answer": str(row["answer"])})

    scorers = runpy.run_path(str(Path(__file__).with_name("scorers.py")))  # this file is loaded outside its package

    def calculation(completion, answer):
        return scorers["calculation"]([completion[-1]["content"] or ""], {"answer": answer})

    rubric = vf.Rubric(funcs=[calculation])
    return vf.SingleTurnEnv(dataset=Dataset.from_list(train), eval_dataset=Dataset.from_list(held_out), rubric=rubric)
