"""`rl env install`, with the real uv, from a local stand-in for the Hub into a venv of its own."""

import json
import shutil
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rl.cli.commands.env import install
from rl_core.errors import InputError, RunError

pytestmark = pytest.mark.skipif(not shutil.which("uv"), reason="it installs with uv")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """hub(name, how, requirement) publishes an environment, and returns the Hub's URL."""
    site = tmp_path / "hub"
    subprocess.run(["uv", "venv", "--quiet", "--python", sys.executable, tmp_path / "venv"], check=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/bin/python"))

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{url}/simple")

        def publish(name, how, requirement="", version="1.0"):
            module = name.replace("-", "_")
            wheel, info = site / f"simple/{name}/{module}-{version}-py3-none-any.whl", f"{module}-{version}.dist-info"
            wheel.parent.mkdir(parents=True)
            with zipfile.ZipFile(wheel, "w") as files:
                needs = f"Requires-Dist: {requirement}\n" if requirement else ""
                files.writestr(f"{module}.py", "def load_environment(): ...")
                files.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
                files.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
                files.writestr(f"{info}/RECORD", "")
            places = {"wheel_url": f"{url}/{wheel.relative_to(site)}", "simple_index_url": f"{url}/simple"}
            (site / "owner" / name).mkdir(parents=True)
            (site / "owner" / name / "@latest").write_text(json.dumps({"data": {how: places[how]}}))
            return url

        yield publish
        server.shutdown()


def installed(tmp_path):
    return sorted(path.stem for path in tmp_path.glob("venv/lib/*/site-packages/*.dist-info"))


@pytest.mark.parametrize("how", ["wheel_url", "simple_index_url"])
def test_an_environment_is_installed(how, hub, tmp_path):
    install("owner/some-task", hub("some-task", how))
    assert installed(tmp_path) == ["some_task-1.0"]


def test_one_that_would_move_a_pin_is_refused_with_the_cure(hub, tmp_path):
    hub("verifiers", "wheel_url", version="0.4.0")
    with pytest.raises(RunError, match=r'python = "\.venv-new-task/bin/python"'):
        install("owner/new-task", hub("new-task", "wheel_url", "verifiers>=0.4"))
    assert installed(tmp_path) == []


@pytest.mark.parametrize(("name", "message"), [("owner/typo", "no public environment"), ("task", "as owner/name")])
def test_a_wrong_name_is_refused(name, message, hub):
    with pytest.raises(InputError, match=message):
        install(name, hub("some-task", "wheel_url"))
