import pytest

from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run.folder import claim


def config(folder=None, **settings):
    return Config(model="m", env=[{"id": "e"}], output_dir=folder and str(folder), **settings)


def test_a_live_runs_folder_is_refused(tmp_path):
    with claim(config(tmp_path, seed=1)) as folder:
        with pytest.raises(InputError, match="in use by a live run"), claim(config(tmp_path, seed=2)):
            pass
        assert "seed = 1" in folder.config.read_text()


def test_a_folder_is_reused_only_until_a_batch_was_made(tmp_path):
    for _ in range(2):
        with claim(config(tmp_path)) as folder:
            pass
    (folder.rollouts / "step_1.jsonl").write_text("{}")
    with pytest.raises(InputError, match="already holds a run"), claim(config(tmp_path)):
        pass


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    with pytest.raises(InputError, match="other files"), claim(config(tmp_path)):
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_default_folders_differ_and_stay_under_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with claim(config(name="../a b")) as first, claim(config(name="../a b")) as second:
        assert first.path != second.path
        assert first.path.parent == second.path.parent == tmp_path / "outputs"
