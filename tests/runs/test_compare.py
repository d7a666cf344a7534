import json
import shutil
from pathlib import Path

import pytest

from support.runs import rl, rows, turns_of, write_config


@pytest.fixture(scope="module")
def compared(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    config = write_config(folder, tiny(), max_steps=12, batch_size=32, eval={"num_examples": 60})
    command = ["compare", *config, "--vary", "learning_rate=0.01,0.01,0", "--seeds", 1]
    return folder / "run", command, json.loads(rl(*command, "--json").stdout)["envs"]["task"]


def test_a_config_does_not_differ_from_itself_but_from_learning_rate_0(compared):
    folder, _, (_, same, frozen) = compared
    assert (same["difference"]["verdict"], frozen["difference"]["verdict"]) == ("within noise", "worse")
    assert (folder / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_an_arms_tokens_are_those_of_its_rollouts(compared):
    arm = compared[2][0]
    rollouts = [each for path in Path(arm["runs"][0]).glob("rollouts/*.jsonl") for each in rows(path)]
    assert arm["tokens"]["0"] == sum(len(turn.sampled_ids) for each in rollouts for turn in turns_of(each))


def test_a_frozen_arm_never_reaches_what_the_others_learn(compared):
    first, _, frozen = compared[2]
    assert 0 < first["reach"]["tokens"] < first["tokens"]["0"]
    assert (frozen["reach"]["tokens"], frozen["reach"]["reached"]) == (None, 0)


def test_finished_runs_are_compared_by_their_settings(compared):
    first, _, frozen = compared[2]
    row = json.loads(rl("compare", *frozen["runs"], *first["runs"], "--json").stdout)["envs"]["task"][1]
    assert (row["arm"], row["difference"]["mean"]) == ("learning_rate=0.01", -frozen["difference"]["mean"])


def test_runs_of_one_name_and_different_sources_are_never_pooled(compared, tmp_path):
    folder = shutil.copytree(compared[0], tmp_path / "copy")
    (advantage,) = folder.glob("2-*/seed-0/sources/advantage-step_1.py")
    advantage.write_text("# another text")
    arms = [row["arm"] for row in json.loads(rl("compare", folder, "--json").stdout)["envs"]["task"]]
    assert ["(source" in arm for arm in arms] == [True, True, False]
    assert "another" in rl(*compared[1], "--output-dir", folder, status=2).stderr


def test_a_loss_edited_during_a_comparison_stops_it(tiny, tmp_path):
    (tmp_path / "a.py").write_text(
        "def mine(batch):\n    open(__file__, 'a').write('#')\n    return -batch.advantages * batch.logprobs\n"
    )
    config = write_config(tmp_path, tiny(), max_steps=1, eval={"num_examples": 4})
    done = rl("compare", *config, "--vary", "loss.name=a.py:mine,a:mine", cwd=tmp_path, status=2)
    assert "a.py was edited during the comparison" in done.stderr


def test_it_continues_with_what_is_unfinished_and_refuses_other_settings(compared):
    _, command, arms = compared
    assert "another max_steps" in rl(*command, "--max-steps", 3, status=2).stderr
    shutil.rmtree(f"{arms[2]['runs'][0]}/final")
    done = rl(*command)
    assert done.stderr.count("already done") == 2
    assert "worse" in done.stdout
    assert "from step 12" in done.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fingerprint": "edited-0-0"}, "other versions of the environment"),
        ({"missing": 1}, "missing"),
        ({"verdict": "broken"}, "broken"),
    ],
)
def test_an_edited_environment_or_a_flawed_eval_supports_no_comparison(change, message, compared, tmp_path):
    folder = shutil.copytree(compared[0], tmp_path / "copy")
    (path,) = folder.glob("2-*/seed-0/evals.jsonl")
    path.write_text("".join(json.dumps(row | change) + "\n" for row in rows(path)))
    assert message in rl("compare", folder, status=2).stderr
