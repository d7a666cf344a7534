import json
import shutil

import pytest

from support.runs import rl, write_config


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


def test_finished_runs_are_compared_by_their_settings(compared):
    first, _, frozen = compared[2]
    row = json.loads(rl("compare", *frozen["runs"], *first["runs"], "--json").stdout)["envs"]["task"][1]
    assert (row["arm"], row["difference"]["mean"]) == ("learning_rate=0.01", -frozen["difference"]["mean"])


def test_it_continues_with_what_is_unfinished_and_refuses_other_settings(compared):
    folder, command, arms = compared
    assert "another max_steps" in rl(*command, "--max-steps", 3, status=2).stderr
    shutil.rmtree(f"{arms[2]['runs'][0]}/final")
    done = rl(*command)
    assert done.stderr.count("already done") == 2
    assert "worse" in done.stdout
    assert len([*folder.glob("3-*/unfinished-*/metrics.jsonl")]) == 1
