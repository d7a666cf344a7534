"""The orchestrator is killed and resumed, and its workers die, between a server and a trainer that take no time."""

from collections import Counter

from orchestrator.envs.client import MAX_FATAL_REPLIES
from rl.launch.final_score import final_scores
from rl_core import files
from rl_core.run import history
from rl_core.run.folder import RunFolder
from support.instant import orchestrate
from support.runs import env


def trained_examples(result):
    return Counter(each["example_id"] for step in range(1, 21) for each in result.rows(f"rollouts/step_{step}.jsonl"))


async def test_a_resume_trains_what_was_in_flight_once_and_makes_up_an_unfinished_eval(tiny, tmp_path):
    slow = env("digits", "held", seconds=2.0)
    settings = {
        "env": [env("digits", size=500, seconds=0.01)],
        "max_steps": 20,
        "max_staleness": 3,
        "checkpoints": {"interval": 3},
        "eval": {"interval": 10, "num_examples": 2, "env": [slow]},
    }
    first = await orchestrate(tmp_path, tiny(), on_step=lambda step, process: step == 9 and process.kill(), **settings)
    saved = max(files.by_step(first.folder / "checkpoints"))
    assert [*first.folder.glob(f"checkpoints/step_{saved}/unevaluated/policy-0-*")]

    result = await orchestrate(tmp_path, tiny(), resume=saved, **settings)
    assert result.status == 0, result.said
    assert [row["step"] for row in result.rows("metrics.jsonl")] == list(range(1, 21))
    unbroken = await orchestrate(tmp_path / "unbroken", tiny(), **settings | {"eval": {"num_examples": 0}})
    assert trained_examples(result) == trained_examples(unbroken)
    assert list(trained_examples(result).values()) == [4] * 80
    evals = [row for row in result.rows("evals.jsonl") if row["env"] == "held"]
    assert [(row["step"], result.rows(row["file"])[0]["turns"][0]["version"]) for row in evals] == [
        (0, 0),
        (10, 10),
        (20, 20),
    ]


async def test_a_worker_that_dies_or_hangs_is_replaced_and_no_group_is_lost(tiny, tmp_path):
    def order(step, _):
        if name := {1: "exit", 5: "block"}.get(step):
            (tmp_path / name).touch()

    envs = [env("unruly", orders=str(tmp_path)) | {"timeout": 3.0}]
    result = await orchestrate(tmp_path, tiny(), on_step=order, env=envs, max_steps=10, max_staleness=1)
    assert result.status == 0, result.said
    assert "the environment's last words" in result.said
    assert 'env "unruly" hung' in result.said
    assert "in letters" in (result.folder / "logs/env-0.log").read_text()
    assert [row["rollouts/errors"] for row in result.rows("metrics.jsonl")] == [0] * 10


async def test_a_reply_that_kills_its_worker_fails_alone(tiny, tmp_path):
    envs = [env("unruly", orders=str(tmp_path), fatal_start="7")]
    result = await orchestrate(tmp_path, tiny(), env=envs, max_steps=2, batch_size=12, max_staleness=0)
    assert result.status == 0, result.said
    rollouts = result.rows("rollouts/step_1.jsonl") + result.rows("rollouts/step_2.jsonl")
    fatal = [each["completion"][0]["content"].startswith("7") for each in rollouts]
    assert (len(rollouts), any(fatal)) == (24, True)
    assert [bool(each["error"]) and each["reward"] == 0 for each in rollouts] == fatal


async def test_a_resume_notices_other_examples_of_the_same_number(tiny, tmp_path):
    def write(word):
        (tmp_path / "a.csv").write_text("question,answer\n" + "".join(f"{word} {n},1\n" for n in range(60)))

    envs = [{"id": "dataset", "args": {"path": str(tmp_path / "a.csv"), "rewards": {"regex": {"pattern": "^[0-4]"}}}}]
    settings = {"env": envs, "eval": {"interval": 1}}
    write("old")
    await orchestrate(tmp_path, tiny(), max_steps=2, **settings)
    write("new")
    result = await orchestrate(tmp_path, tiny(), resume=2, max_steps=3, **settings)
    assert "training examples and eval examples changed after step 2" in result.said
    run = RunFolder(result.folder)
    assert history.best_step(run, run.read_config()) == 3
    assert final_scores(run)[0].text.endswith("had other examples or settings, or another version of the environment")


async def test_a_worker_that_keeps_dying_ends_the_run_with_its_last_words(tiny, tmp_path):
    envs = [env("unruly", orders=str(tmp_path), size=1, fatal_row=0)]
    result = await orchestrate(tmp_path, tiny(), env=envs, max_restarts=1)
    assert result.status == 1
    assert result.said.count("It is restarted") == 1 + MAX_FATAL_REPLIES
    assert result.said.endswith("the environment's last words")


async def test_a_group_that_kills_its_worker_only_as_a_whole_ends_the_run(tiny, tmp_path):
    envs = [env("unruly", orders=str(tmp_path), fatal_together=True)]
    result = await orchestrate(tmp_path, tiny(), env=envs, batch_size=4, max_staleness=0, max_restarts=2)
    assert result.status == 1
    assert result.said.count("It is restarted") == 2
    assert result.said.endswith("the group was too much")


async def test_a_rollout_has_a_time_limit(tiny, tmp_path):
    result = await orchestrate(
        tmp_path, tiny(), env=[env("digits", size=20, stuck=0) | {"time_limit": 3.0}], max_steps=6
    )
    assert result.status == 0
    assert "it took more than 3 s" in result.said
