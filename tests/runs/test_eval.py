"""`rl eval`, `rl env init` and `--dry-run`, through the real command."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rl_checks import reference
from support.runs import env, rl, rows, turns_of, write_config


def test_a_new_environment_is_played_by_a_model_and_by_its_adapter(tiny, adapter, tmp_path):
    rl("env", "init", "my-sums", cwd=tmp_path)
    assert "File exists" in rl("env", "init", "my-sums", cwd=tmp_path, status=2).stderr
    flags = ["-n", 5, "-r", 3, "--sampling.max-tokens", 8, "--json"]
    reports = json.loads(rl("eval", "my-sums", "-m", tiny(), "-m", adapter(), *flags, cwd=tmp_path).stdout)

    for report, name, weights in zip(reports, (tiny(), adapter()), (None, adapter()), strict=True):
        assert (report["model"], report["env"], report["examples"], report["rollouts"]) == (str(name), "my-sums", 5, 15)
        rollouts = rows(report["file"])
        assert report["reward"] == pytest.approx(sum(rollout["reward"] for rollout in rollouts) / 15)
        turns = [turn for rollout in rollouts for turn in turns_of(rollout)]
        assert reference.mismatch(reference.load(tiny(), weights), turns)[0] < 1e-6


async def test_an_endpoint_plays_with_tools_and_gets_only_the_key_that_was_named(tmp_path, fresh_processes):
    keys = set()

    async def chat(request):
        body = await request.json()
        keys.add(request.headers["Authorization"])
        if body["model"] == "absent":
            return web.json_response({"error": {"message": f"no such model for {keys}"}}, status=404)
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"x": "hi"}'}
        message = {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        }
        if (last := body["messages"][-1])["role"] == "tool":
            message = {"role": "assistant", "content": last["content"]}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    async with TestServer(app) as server:
        flags = [
            "--env.0.args.kind",
            "tool",
            "-m",
            "good",
            "-m",
            "absent",
            "-n",
            2,
            "-b",
            server.make_url("/v1"),
            "-k",
            "MINE",
        ]
        variables = {"MINE": "named-1234", "OPENAI_API_KEY": "not named"}
        done = await asyncio.to_thread(
            rl, "eval", env("episodes")["id"], *flags, cwd=tmp_path, variables=variables, status=1
        )

    assert keys == {"Bearer named-1234"}
    assert "named-1234" not in done.stdout + done.stderr
    good, absent = done.stdout.splitlines()[-2:]
    assert good.endswith(("no_signal", "too_easy"))
    assert absent.endswith("not comparable: it is broken")
    assert "no such model" in done.stdout
    assert "run one at a time" not in done.stdout
    (file,) = tmp_path.glob("outputs/eval-*/1/evals/*.jsonl")
    assert [rollout["completion"][-1]["content"] for rollout in rows(file)] == ["hi!"] * 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gsm8k", "name an environment and a model"),
        ("gsm8k -m x --start-from y", "with -m"),
        ("gsm8k -m x -n 0", "-n must be"),
        ("gsm8k -m x -b localhost", "a whole URL"),
        ("gsm8k -m x -b http://localhost -k UNSET_KEY", "-k must name"),
        ("gsm8k -m ./nowhere", "no such folder"),
        ("gsm8k -m x --env.0.python nowhere/python", "is not a program"),
    ],
)
def test_a_wrong_eval_is_refused(arguments, message, tmp_path):
    assert message in rl("eval", *arguments.split(), cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_dry_run_scores_real_rollouts_and_leaves_the_run_folder_alone(tiny, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/mine").write_text("kept")
    said = rl(*write_config(tmp_path, tiny(), eval={"env": [env("digits")]}), "--dry-run").stdout
    assert 'dry run (train) of "task": reward' in said
    assert 'dry run (eval) of "digits": reward' in said
    assert "step 1" not in said
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["mine"]
