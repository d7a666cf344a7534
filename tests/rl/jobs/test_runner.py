import os
import signal
from contextlib import nullcontext

from rl.jobs import home, runner
from rl.launch import launcher
from rl_core.config import Config
from rl_core.run.folder import claim, write_config


def test_a_queued_job_gets_the_secrets_as_they_are_when_it_starts(tmp_path, monkeypatch):
    def earlier_job(folder):
        home.set_secret("REMOVED_KEY", None)
        home.set_secret("CHANGED_KEY", "second-456")
        return None

    seen = {}
    monkeypatch.setattr(os, "environ", {"TERCET_HOME": str(tmp_path / "home"), "MY_URL": "abc"})
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(runner, "exit_on_error", nullcontext)
    monkeypatch.setattr(runner, "earlier_job", earlier_job)
    monkeypatch.setattr(launcher, "launch", lambda *_, **__: seen.update(os.environ))
    for name in ("REMOVED_KEY", "CHANGED_KEY"):
        home.set_secret(name, "first-123")
    with claim(
        config := Config(model="m", env=[{"id": "e"}], device="cpu", output_dir=str(tmp_path / "run"))
    ) as folder:
        write_config(folder.submitted, config.to_toml())
    folder.job.write_text('{"id": "a"}')
    runner.main(folder, dry_run=False)
    assert [seen.get(name) for name in ("REMOVED_KEY", "CHANGED_KEY", "MY_URL")] == [None, "second-456", "abc"]
