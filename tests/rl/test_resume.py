import pytest

from rl.resume import find_run, with_run_config
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run_folder import claim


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
    assert find_run(config(seed=1)).path == third.path
    with pytest.raises(InputError, match="Say which"):
        find_run(config(seed=2))


@pytest.mark.parametrize(
    "words", ["--resume RUN", "--resume --output-dir RUN", "--output_dir=RUN --resume", "@RUN/config.toml --resume"]
)
def test_a_run_is_named_in_any_of_the_usual_ways(words, tmp_path):
    run = saved_run(output_dir=str(tmp_path / "my run"))
    arguments = with_run_config([word.replace("RUN", str(run.path)) for word in words.split()])
    assert str(run.config) in "".join(arguments)
    assert arguments[-1] == f"--output-dir={run.path}"
