import pytest

from rl.cli import main
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.run.folder import claim


def saved_run(folder, **settings):
    with claim(Config(model="m", env=[{"id": "task"}], output_dir=str(folder), **settings)) as run:
        run.checkpoint(1).mkdir()
    return run


@pytest.fixture
def resumed(monkeypatch):
    """resumed(words) is the config with which that command line has the launcher resume a run."""

    def config_of(words):
        calls = []
        monkeypatch.setattr("rl.launch.launcher.launch", lambda *arguments: calls.append(arguments))
        main.run(words)
        ((config, *switches),) = calls
        assert switches == [False, True, False]
        return config

    return config_of


@pytest.mark.parametrize(
    "line",
    [
        "--resume RUN",
        "--resume=RUN",
        "--resume --output-dir RUN",
        "--output_dir=RUN --resume",
        "@RUN/config.toml --resume",
        "--resume @ RUN/config.toml",
    ],
)
def test_a_run_is_named_in_any_of_the_usual_ways(line, resumed, tmp_path):
    run = saved_run(tmp_path / "my run", seed=5, device="cpu")
    config = resumed([word.replace("RUN", str(run.path)) for word in line.split()])
    assert (config.output_dir, config.seed, config.device) == (str(run.path), 5, "cpu")


def test_a_setting_that_nobody_names_stays_as_the_run_had_it(resumed, tmp_path):
    run = saved_run(tmp_path / "run", loss={"name": "dapo", "args": {"clip_high": 0.3}}, seed=5)
    (tmp_path / "a.toml").write_text('model = "m"\nmax_steps = 7\n[[env]]\nid = "task"\n')
    words = ["@", str(tmp_path / "a.toml"), "--resume", str(run.path)]
    kept = resumed(words)
    assert (kept.loss.name, kept.loss.args, kept.seed, kept.max_steps) == ("dapo", {"clip_high": 0.3}, 5, 7)
    named = resumed([*words, "--loss.name", "gspo"])
    assert (named.loss.name, named.loss.args) == ("gspo", {})


def test_a_requeued_run_keeps_its_learning_rate_and_batch_whatever_the_defaults_are(monkeypatch, tmp_path):
    run = saved_run(tmp_path / "run", learning_rate=1e-5, batch_size=128, rollouts_per_example=8)
    (tmp_path / "a.toml").write_text('model = "m"\n[[env]]\nid = "task"\n')
    configs = []
    monkeypatch.setattr("rl.launch.launcher.launch", lambda config, *_: configs.append(config))
    for folder in (run.path, tmp_path / "new"):
        main.run(["@", str(tmp_path / "a.toml"), "--output-dir", str(folder), "--resume-if-any"])
    settings = [(config.learning_rate, config.batch_size, config.max_staleness) for config in configs]
    assert settings == [(1e-5, 128, 2), ("auto", 32, 1)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--resume", "name the run to continue"),
        ("--resume RUN --output-dir elsewhere", "resumes in its own folder"),
        ("--resume RUN --dry-run", "nothing to resume"),
        ("--resume RUN/checkpoints", "is a part of a run"),
        ("--model m --env.0.id task --resume-if-any", "needs a run folder"),
    ],
)
def test_an_unclear_resume_is_refused(line, message, tmp_path):
    run = saved_run(tmp_path / "run")
    with pytest.raises(InputError, match=message):
        main.run([word.replace("RUN", str(run.path)) for word in line.split()])
