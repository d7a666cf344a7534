"""Whole runs with a teacher, with hooks, and with an algorithm for each environment."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

from rl_checks import models, reference
from support.live import Live
from support.runs import env, rl, rows, turns_of, write_config
from support.servers import url_of

STATEFUL = """from trainer.losses import loss

def count_steps(batch, state):
    state["steps"] = state.get("steps", 0) + 1

def running_baseline(groups, state):
    state["batches"] = state.get("batches", 0) + 1
    return [[state["batches"]] * len(group.rollouts) for group in groups]

async def ask(group, models):
    return {"teacher_logprobs": [await models.teacher.logprobs(rollout) for rollout in group.rollouts]}

@loss(annotate=ask, needs="teacher_logprobs", advantage=running_baseline, after_step=count_steps)
def mine(batch):
    return -batch.advantages * batch.values["teacher_logprobs"].exp() * batch.logprobs
"""


def assert_scored_by(model, rollouts):
    turns = [turn for rollout in rollouts for turn in turns_of(rollout)]
    with torch.no_grad():
        for turn, expected in zip(turns, reference.logprobs(model, turns), strict=True):
            assert turn.values["teacher_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_each_environment_has_its_algorithm_and_a_killed_run_keeps_their_state_and_its_teacher(tiny, adapter, tmp_path):
    (tmp_path / "mine.py").write_text(STATEFUL)
    envs = [
        env("episodes", "own", kind="forgetful") | {"loss": f"{tmp_path}/mine.py:mine"},
        env("episodes", "echo", kind="talk") | {"loss": "echo", "advantage": "discounted"},
        env("episodes", "opd", kind="talk"),
        env("episodes", "self", kind="talk") | {"loss": {"name": "opsd", "args": {"hint": "feedback"}}},
    ]
    settings = {"loss": "opd", "teacher": {"model": str(adapter())}, "optimizer": {"name": "muon"}, "env": envs}
    settings |= {"max_steps": 9, "max_seq_len": 256, "batch_size": 8, "rollouts_per_example": 2}
    arguments = write_config(tmp_path, tiny(), checkpoints={"interval": 2}, **settings)
    with Live(tmp_path, arguments) as live:
        live.start().until(lambda: live.step >= 1)
        (teacher,) = [each for each in live.processes("inference") if each.info["cmdline"][-1] == "teacher"]
        teacher.kill()
        live.until(lambda: "restarting the teacher" in live.said)
        live.until(lambda: live.step >= 5)
        live.launcher.kill()
        live.end()
        assert live.start("--resume").end() == 0, live.said

    metrics, teacher = rows(live.run / "metrics.jsonl"), reference.load(tiny(), adapter())
    assert [row["state/own/steps"] for row in metrics] == list(range(1, 10))
    assert all(row["loss/echo/environment_cross_entropy"] > 0 and row["loss/self/teacher_kl"] for row in metrics)
    for step in range(1, 10):
        rollouts = rows(live.run / f"rollouts/step_{step}.jsonl")
        assert {each["advantage"] for each in rollouts if each["env"] == "own"} == {step}
        assert_scored_by(teacher, [each for each in rollouts if each["env"] in ("own", "opd")])

    # In step 1 the policy is the base model. Its hint goes into the first message, and all other tokens stay.
    tokenizer, hint = models.tokenizer(), "\n\nAn earlier attempt got this feedback:\nAnd?\nAnd?"
    first = rows(live.run / "rollouts/step_1.jsonl")
    hinted = [each for each in first if each["env"] == "self"]
    for turn in [turn for rollout in hinted for turn in rollout["turns"]]:
        at = len(tokenizer.encode(tokenizer.decode(hinted[0]["turns"][0]["prompt_ids"]).partition("Go")[0] + "Go"))
        turn["prompt_ids"][at:at] = tokenizer.encode(hint)
    assert_scored_by(reference.load(tiny()), hinted)
    last_turn = turns_of(next(each for each in first if each["env"] == "echo"))[-1]
    assert [tokenizer.decode(last_turn.prompt_ids[start:end]) for start, end, _ in last_turn.environment_spans] == [
        "And?"
    ]

    replay = rl("loss", "replay", live.run, "--advantage", "trained", "--advantage", "mean", "--json")
    recorded, swapped = json.loads(replay.stdout)["losses"]
    assert (recorded["loss"], recorded["warnings"]) == (pytest.approx(metrics[-1]["loss"], rel=1e-4), [])
    assert swapped["loss"] != pytest.approx(recorded["loss"])


@pytest.mark.tier(3)
def test_vllm_serves_a_teacher(tiny, adapter, tmp_path, on_vllm):
    settings = {"loss": "opd", "teacher": {"model": str(adapter())}, "inference": on_vllm, "max_steps": 1}
    rl(*write_config(tmp_path, tiny(), **settings))
    assert "(APIServer pid=" in (tmp_path / "run/logs/teacher.log").read_text()
    assert_scored_by(reference.load(tiny(), adapter()), rows(tmp_path / "run/rollouts/step_1.jsonl"))


def test_distillation_needs_no_reward_and_no_groups_and_takes_a_running_teacher(tiny, adapter, tmp_path, started):
    with url_of(started(backend="embedded")) as url:
        teacher = {"model": str(tiny()), "client": {"base_url": url}}
        settings = {"rollouts_per_example": 1, "max_flat_steps": 2, "max_steps": 8, "start_from": str(adapter())}
        settings |= {"lora": {"r": 4, "alpha": 8}, "learning_rate": 1e-2, "batch_size": 32}
        done = rl(*write_config(tmp_path, tiny(), {"flat_rollouts": 10**6}, loss="opd", teacher=teacher, **settings))
    assert "warning" not in done.stdout
    assert_scored_by(reference.load(tiny()), rows(tmp_path / "run/rollouts/step_1.jsonl"))
    kl = [row["loss/teacher_kl"] for row in rows(tmp_path / "run/metrics.jsonl")]
    assert len(kl) == 8
    assert sum(kl[3:]) / 5 < 0.85 * kl[0]  # one step's is noisy. It is about 0.6 of the first


@contextmanager
def chat_endpoint(answer):
    """Yields the URL of a server that answers chats with `answer(messages)`, and the keys that it was sent."""
    keys = set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            keys.add(self.headers["Authorization"])
            text = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"])
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}).encode()
            )

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}/v1", keys
        server.shutdown()


def test_any_chat_endpoint_can_write_the_rollouts_or_judge_them(tiny, tmp_path):
    def answer(messages):
        return "2 > 1" if "Rank the replies" in messages[0]["content"] else "hello"

    envs = [env("episodes", "shown", kind="talk") | {"loss": "sft"}, env("digits", "judged", never=1.0)]
    with chat_endpoint(answer) as (url, keys):
        teacher = {"model": "theirs", "client": {"base_url": url, "api_key_var": "THEIR_KEY"}}
        settings = {"loss": "judge", "teacher": teacher, "env": envs, "rollouts_per_example": 2, "batch_size": 4}
        arguments = write_config(tmp_path, tiny(), max_seq_len=256, **settings)
        assert "THEIR_KEY is not set" in rl(*arguments, status=2).stderr
        rl(*arguments, variables={"THEIR_KEY": "sk-of-the-teacher-1", "CUDA_VISIBLE_DEVICES": ""})
    assert keys == {"Bearer sk-of-the-teacher-1"}

    rollouts = rows(tmp_path / "run/rollouts/step_1.jsonl")
    assert sorted(each["advantage"] for each in rollouts if each["env"] == "judged") == [-1, 1]
    shown = [turn for each in rollouts if each["env"] == "shown" for turn in turns_of(each)]
    assert {models.tokenizer().decode(turn.sampled_ids) for turn in shown} == {"hello<|im_end|>"}
    with torch.no_grad():
        before, after = (
            reference.logprobs(reference.load(tiny(), each), shown) for each in (None, tmp_path / "run/final")
        )
    assert torch.cat(after).mean() > torch.cat(before).mean()
    assert all(row["mismatch_kl"] < 1e-6 for row in rows(tmp_path / "run/metrics.jsonl"))
