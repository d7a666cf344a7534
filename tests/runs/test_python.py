"""`rl.train` from a script and from a real notebook."""

import asyncio
import json
import subprocess
import sys

import nbformat
import pytest
import verifiers as vf
from aiohttp import web
from aiohttp.test_utils import TestServer
from nbclient import NotebookClient

import rl
from support.runs import rows

DEFINITIONS = """
import re
import verifiers as vf
from scoring import share

WANTED = re.compile("[a-z]", re.I)

class Letters(vf.SingleTurnEnv):
    def __init__(self, bonus, **settings):
        super().__init__(rubric=vf.Rubric(funcs=[self.letters]), **settings)
        self.bonus = bonus

    def letters(self, completion):
        return share(count(completion[-1]["content"])) + self.bonus

def count(text):
    return len(WANTED.findall(text))

def my_loss(batch):
    return -batch.advantages * batch.logprobs, {"mine": 7}
"""
CALL = """
import json, rl
from datasets import Dataset
run = rl.train(
    model=MODEL, name="letters", env_class=Letters, env_args={"bonus": 100}, loss=my_loss,
    train_dataset=[{"question": f"Example {n}"} for n in range(20)],
    eval_dataset=Dataset.from_list([{"question": "Held out"}]),
    max_steps=2, batch_size=8, max_seq_len=128, sampling={"max_tokens": 12}, device="cpu",
)
status = run.wait()
result = {"status": status, "metrics": run.metrics(), "url": run.url, "to": str(run.download("adapter"))}
open("result.json", "x").write(json.dumps(result))
"""
SMALL = {"batch_size": 8, "max_seq_len": 128, "sampling": {"max_tokens": 12}, "device": "cpu"}


@pytest.mark.parametrize("place", ["script", "notebook"])
def test_a_class_defined_there_trains(place, tiny, tmp_path):
    (tmp_path / "scoring.py").write_text("def share(count):\n    return count / 12\n")
    cells = [f"MODEL = {str(tiny())!r}", DEFINITIONS, CALL]
    if place == "script":
        (tmp_path / "main.py").write_text("\n".join(cells))
        subprocess.run([sys.executable, "main.py"], cwd=tmp_path, check=True)
    else:
        cells[1] = "%pwd\n" + cells[1]
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": tmp_path}}).execute()
    result = json.loads((tmp_path / "result.json").read_bytes())
    assert (result["status"]["state"], result["url"].endswith(result["status"]["id"])) == ("completed", True)
    assert [(row["reward/mean"] // 2, row["loss/mine"], row["grad_norm"] > 0) for row in result["metrics"]] == [
        (50, 7, True)
    ] * 2
    run = rl.Run(result["status"]["id"]).path
    assert rows(run / "evals/Letters-eval-step_2.jsonl")[0]["prompt"][0]["content"] == "Held out"
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


def test_a_dry_run_reports_a_broken_reward_and_starts_no_job(tiny, tmp_path, monkeypatch):
    def build(dataset):
        def grade(completion):
            return {}["no such grade"]

        return vf.SingleTurnEnv(dataset=dataset, rubric=vf.Rubric(funcs=[grade]))

    monkeypatch.chdir(tmp_path)
    found = rl.train(model=tiny(), env_class=build, train_dataset=[{"question": "Hi"}], dry_run=True, **SMALL)
    assert (found["ok"], found["reports"][0]["verdict"], found["config"]["batch_size"]) == (False, "broken", 8)
    assert "\"grade\" raised KeyError: 'no such grade'" in found["error"]
    assert not [*tmp_path.iterdir()]


async def test_evaluate_rewards_a_model_that_finds_the_answer_by_search(tmp_path, monkeypatch):
    async def chat(request):
        """It searches for the question, and answers with the last word of what it finds."""
        last = (await request.json())["messages"][-1]
        if last["role"] == "tool":
            message = {"content": f"<answer>{last['content'].split()[-1]}</answer>"}
        else:
            function = {"name": "search", "arguments": json.dumps({"query": last["content"]})}
            message = {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}
        return web.json_response({"choices": [{"message": message | {"role": "assistant"}, "finish_reason": "stop"}]})

    monkeypatch.chdir(tmp_path)
    corpus = rl.Corpus(["Italy's capital: Rome", "Spain's capital: Madrid"])
    questions = [{"question": "Italy", "answer": "Rome"}, {"question": "Peru", "answer": "Lima"}]
    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    async with TestServer(app) as server:
        (tmp_path / "endpoints.toml").write_text(f'[searcher]\nmodel = "m"\nurl = "{server.make_url("/v1")}"\n')
        task = {"env_class": rl.SearchEnv, "env_args": {"corpus": corpus}, "train_dataset": questions}
        (report,) = await asyncio.to_thread(rl.evaluate, model="searcher", **task)
    assert (report["env"], report["reward"], report["errors"], report["rollouts"]) == ("SearchEnv", 0.5, 0, 16)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"env_args": {"rubric": vf.Rubric()}}, r"env_args\['rubric'\] is of type Rubric"),
        ({"train_dataset": {"question": ["a"]}}, "list of dicts"),
        ({"env_class": eval("lambda: None", {"__name__": "__main__"})}, "source of .* cannot be found"),
        ({"local_modules": ["no_such_module"]}, "is no module"),
        ({"max_step": 3}, 'Did you mean "max_steps"'),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(keywords, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rl.InputError, match=message):
        rl.train(**{"model": "m", "env_class": vf.SingleTurnEnv} | keywords)
    assert not [*tmp_path.iterdir()]


TRL_SCRIPT = """
import rl
from datasets import Dataset

dataset = Dataset.from_list([{"prompt": PROMPT(n), "letter": "abc"[n % 3], "length": n} for n in range(12)])
text = lambda completion: completion if isinstance(completion, str) else completion[0]["content"]

def near_length(completions, length, **kwargs):
    return [-abs(wanted - len(text(completion))) for completion, wanted in zip(completions, length)]

run = rl.train(
    model=MODEL,
    reward_funcs=[near_length, lambda completions, letter, **_: [text(c).count(letter[0]) for c in completions]],
    reward_weights=[0.5, 2],
    train_dataset=dataset,
    output_dir="run",
    max_steps=2,
    **SMALL,
)
run.wait()
"""


@pytest.mark.parametrize("prompt", ["f'Example {n}'", "[{'role': 'user', 'content': f'Example {n}'}]"])
def test_a_script_with_trls_reward_functions_trains(prompt, tiny, tmp_path):
    header = f"MODEL, SMALL, PROMPT = {str(tiny())!r}, {SMALL}, lambda n: {prompt}"
    (tmp_path / "main.py").write_text(header + TRL_SCRIPT)
    subprocess.run([sys.executable, "main.py"], cwd=tmp_path, check=True)
    for rollout in rows(tmp_path / "run/rollouts/step_2.jsonl"):
        number, reply = int(rollout["prompt"][0]["content"].split()[1]), rollout["completion"][0]["content"]
        expected = {"near_length": -abs(number - len(reply)), "lambda": reply.count("abc"[number % 3])}
        assert rollout["reward_parts"] == expected
        assert rollout["reward"] == 0.5 * expected["near_length"] + 2 * expected["lambda"]
