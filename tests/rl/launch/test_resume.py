import pytest

from rl.launch.resume import find_run
from rl.supervision.rewind import release_weights, rewind
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run.folder import claim


def config(**settings):
    return Config(model="m", env=[{"id": "task"}], **settings)


def saved_run(**settings):
    with claim(config(**settings)) as folder:
        folder.checkpoint(1).mkdir()
    return folder


def test_without_output_dir_the_newest_run_of_these_settings_is_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="nothing to resume"):
        find_run(config())
    _, second, third = saved_run(), saved_run(), saved_run(seed=1)
    assert find_run(config(max_steps=7)).path == second.path
    assert find_run(config(trainer={"ranks": 2})).path == second.path
    assert find_run(config(seed=1)).path == third.path
    with pytest.raises(InputError, match="no run has these settings"):
        find_run(config(seed=2))


def test_the_only_run_of_that_name_is_not_taken_over_by_other_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_run(learning_rate=1e-3)
    with pytest.raises(InputError, match="no run has these settings"):
        find_run(config())


def test_a_rewind_deletes_only_what_tercet_wrote(tmp_path):
    run = saved_run(output_dir=str(tmp_path / "run"))
    own, others = ["weights/policy-3-ab12", "adapters/step_3"], ["weights/mine", "adapters/best-step_3"]
    for name in own + others:
        (run.path / name).mkdir(parents=True)
    release_weights(run, [])
    rewind(run, 1)
    assert [name for name in own + others if (run.path / name).exists()] == others


@pytest.mark.parametrize("stamp", ["{}", '{"format": 1, "tool": "other"}', "[1]", "not JSON"])
def test_another_tools_run_json_does_not_make_a_folder_ours(stamp, tmp_path):
    (tmp_path / "run.json").write_text(stamp)
    with pytest.raises(InputError, match="holds other files"):
        saved_run(output_dir=str(tmp_path))
    with pytest.raises(InputError, match="holds no run"):
        find_run(config(output_dir=str(tmp_path)))
