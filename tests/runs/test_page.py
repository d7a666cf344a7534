"""The web page, in a real browser."""

import http.client
import json
import os
import re
import runpy
import tomllib
import zipfile
from urllib.parse import urlsplit

import msgspec
import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

from rl import Run, api
from rl_checks import models, reference
from support.page import CHROMIUM, browsing, served
from support.runs import rl, rows, write_config

HTML = "<img src=x onerror=document.title='run'><b>bold</b>"
PROMPT = f'It\'s """ \\ {{x}}\n{HTML}'
POINTS = "+(document.querySelector('[aria-label=Reward]').dataset.points ?? 0)"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def link(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERCET_HOME", str(folder / "home"))
        with served(folder) as link:
            yield link


def ask(link, method, path, token=True, body=None, **headers):
    parts = urlsplit(link)
    headers |= {"Authorization": f"Bearer {parts.query.removeprefix('token=')}"} if token else {}
    connection = http.client.HTTPConnection(parts.netloc, timeout=30)
    connection.request(
        method, path, body and json.dumps(body), {key.replace("_", "-"): it for key, it in headers.items()}
    )
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_a_request_without_the_token_from_elsewhere_or_too_large_is_refused(link):
    assert ask(link, "GET", "/api/runs")[0] == 200
    for path in ("/", "/?token=wrong", "/api/runs", "/static/app.js"):
        assert ask(link, "GET", path, token=False)[0] == 401
    secret = {"name": "A", "value": "b"}
    for header in (
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "a.example"},
        {"Sec_Fetch_Site": "same-site"},
    ):
        assert ask(link, "POST", "/api/secret", body=secret, **header)[0] == 403
    assert ask(link, "GET", "/api/secrets") == (200, "[]")
    assert ask(link, "POST", "/api/upload?kind=dataset&name=a.csv", Content_Length=str(2**30))[0] == 413
    assert ask(link, "GET", "/api/preview?upload=../ui-token")[0] == 400


@pytest.fixture(scope="module")
def launched(link, folder, tiny):
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the page is tested in Chromium")
    lines = ["Question;Answer", f"{HTML};é", *(f"Example {number};a" for number in range(29))]
    (folder / "my data.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    with browsing(link) as page:
        page.goto(link)
        assert "token" not in page.url

        page.get_by_role("link", name="Secrets").click()
        page.get_by_label("Name").fill("MY_KEY")
        page.get_by_label("Value").fill("hunter2hunter2")
        page.get_by_role("button", name="Set").click()
        expect(page.get_by_role("cell", name="MY_KEY")).to_be_visible()

        def step(name):
            page.get_by_role("link", name=re.compile(rf"\d. {name}")).click()

        page.get_by_role("link", name="New run").click()
        page.get_by_label("System prompt").fill(PROMPT)
        page.get_by_role("button", name="Next").click()
        page.get_by_label("File").set_input_files(folder / "my data.csv")
        expect(page.get_by_text(re.compile(r"2\d train and \d are held out"))).to_be_visible()
        expect(page.get_by_role("cell", name=HTML)).to_be_visible()
        step("Rewards")
        page.get_by_label("Weight of regex").fill("0.5")
        page.get_by_label("Pattern").fill("[a-e]")
        step("Model")
        settings = {"Model": tiny(), "Steps": 2, "Examples a step": 2, "Tokens a reply": 12, "Tokens a rollout": 256}
        for label, value in settings.items():
            page.get_by_label(re.compile(f"^{label}")).fill(str(value))
        page.reload()
        step("Task")
        expect(page.get_by_label("System prompt")).to_have_value(PROMPT)
        step("Launch")
        for kind in ("toml", "json", "py", "ipynb"):
            with page.expect_download() as download:
                page.get_by_role("button", name=f".{kind}").click()
            zipfile.ZipFile(download.value.path()).extractall(folder / kind)
        step("Model")
        page.get_by_label("Steps").fill("100000")
        step("Launch")
        page.get_by_role("button", name="Launch").click()

        page.wait_for_url(re.compile("#/run/"))
        run = Run(page.url.rpartition("/")[2])
        try:
            drawn = 0
            for _ in range(2):
                while (now := page.evaluate(POINTS)) <= drawn:
                    assert run.status()["state"] in ("queued", "running"), run.status()
                    page.wait_for_timeout(500)
                drawn = now
            expect(page.get_by_text("dataset, before training")).to_be_visible()
            expect(page.get_by_text(re.compile("CPU .* busy"))).to_be_visible()
            page.get_by_role("button", name="Stop").click()
            expect(page.get_by_role("button", name="Resume")).to_be_visible(timeout=60_000)
        finally:
            run.stop()

        first = rows(run.path / "rollouts/step_1.jsonl")
        encode = models.tokenizer().encode
        first[0]["completion"][0]["content"] = HTML
        first[0]["extra"] = True
        first[0]["turns"][0] |= {"sampled_ids": encode(HTML), "logprobs": [-1.0] * len(HTML)}
        for row in first:
            row["turns"][0]["values"] = {"teacher_logprobs": [-3.0] * len(row["turns"][0]["logprobs"])}
        first[0]["turns"][0]["advantages"] = [0.25] * len(HTML)
        (run.path / "rollouts/step_1.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(first))
        page.get_by_role("link", name="Rollouts").click()
        page.get_by_label("Step").fill("1")
        page.keyboard.press("Enter")
        page.wait_for_url(re.compile("/rollouts/1$"))
        page.get_by_role("link", name="Group 0").click()
        group = [row for row in first if row["group"] == 0]
        expect(page.locator(".completion")).to_have_count(len(group))
        expect(page.locator(".completion", has_text="extra rollout")).to_have_count(sum(row["extra"] for row in group))
        expect(page.locator(".soft:text-is('expected answer') + .text")).to_have_text(re.compile("^[aé]$"))
        expect(page.locator(".completion .text", has_text=HTML)).to_be_visible()
        assert (page.locator("main img, main .text b").count(), page.title()) == (0, "Tercet")
        for shading, title in (("advantage", "advantage 0.25"), ("the teacher's disagreement", "model's: -2.00")):
            page.get_by_label("Shade tokens by").select_option(shading)
            expect(page.locator(".completion .text", has_text=HTML).get_by_title(title)).to_have_count(len(HTML))
        page.get_by_role("link", name="Follow this example").click()
        expect(page.get_by_role("link", name="Step 1", exact=True)).to_be_visible()

        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        zipfile.ZipFile(download.value.path()).extractall(folder / "adapter")
    return run


def test_a_run_that_was_launched_watched_and_stopped_there_is_downloaded(launched, folder, tiny):
    assert launched.status()["state"] == "stopped"
    assert reference.load(tiny(), folder / "adapter").peft_config["default"].r == 32


def test_a_run_from_the_form_gets_the_defaults_for_rare_successes(launched):
    config = tomllib.loads((launched.path / "config.toml").read_text())
    assert (config["batch_size"], config["rollouts_per_example"]) == (8, 4)  # the form asked for 2 examples a step
    assert (config["extra_rollouts"], config["advantage"]["name"]) == (8, "max_rl")


class Submitted(Exception):
    pass


def test_each_exported_format_gives_the_same_config_and_the_notebook_trains(launched, folder, monkeypatch):
    nbformat.validate(notebook := nbformat.read(folder / "ipynb/train-my-data.ipynb", as_version=4))
    NotebookClient(notebook, resources={"metadata": {"path": folder / "ipynb"}}).execute()
    (run,) = folder.glob("ipynb/outputs/*")
    assert len(Run(run).metrics()) == 2

    def submit(config, **_):
        raise Submitted(config.to_toml())

    monkeypatch.setattr(api, "submit", submit)
    monkeypatch.chdir(folder / "py")
    with pytest.raises(Submitted) as script:
        runpy.run_path("train-my-data.py", run_name="__main__")
    files = [rl("config", "@", f"train-my-data.{kind}", cwd=folder / kind).stdout for kind in ("toml", "json")]
    original, exported = (tomllib.loads((each / "config.toml").read_text()) for each in (launched.path, run))
    assert [tomllib.loads(text) for text in [*files, str(script.value)]] == [exported] * 3
    assert exported["env"][0]["args"]["system_prompt"] == PROMPT
    original["env"][0]["args"]["path"] = "data/my data.csv"
    assert original | {"max_steps": 2, "eval": exported["eval"]} == exported


def test_a_secret_wins_over_env_file_in_a_job_and_is_stored_nowhere_in_its_run(link, tiny, tmp_path):
    ask(link, "POST", "/api/secret", body={"name": "MY_KEY", "value": "from the page"})
    assert "from the page" not in ask(link, "GET", "/api/secrets")[1]
    (tmp_path / "a.env").write_text("MY_KEY=from the file\n")
    task = {"secret": "MY_KEY", "copy_secret_to": str(tmp_path / "seen")}
    config = write_config(tmp_path, tiny(), task, max_steps=1, env_file=["a.env"])
    job = Run(json.loads(rl("submit", *config, "--json").stdout)["id"])
    assert job.wait()["state"] == "completed"
    assert (tmp_path / "seen").read_text() == "from the page"
    assert "my key is [MY_KEY]" in (job.path / "logs/env-0.log").read_text()
    assert not [path for path in job.path.rglob("*") if path.is_file() and b"from the page" in path.read_bytes()]
