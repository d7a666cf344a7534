"""The page's views of runs, in a real browser. One real run is copied and edited into each case."""

import json
import re
import shutil

import msgspec
import pytest
from playwright.sync_api import expect

from rl import Run
from rl_checks import models
from support.page import api, opened, show
from support.runs import WITHOUT_GPU, rl, rows, write_config

ENVIRONMENT = """
import os, verifiers as vf
from datasets import Dataset

def load_environment():
    os.environ["MY_URL"]
    rows = lambda numbers: Dataset.from_list([{"question": f"Example {n}"} for n in numbers])
    def letters(completion):
        return sum(each.isascii() and each.isalpha() for each in completion[-1]["content"]) / 12
    rubric = vf.Rubric(funcs=[letters])
    return vf.SingleTurnEnv(dataset=rows(range(50)), eval_dataset=rows(range(50, 56)), rubric=rubric)
"""


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """Holds outputs/first, which `rl @` has trained with a variable that the page's server does not have."""
    folder = tmp_path_factory.mktemp("page")
    (folder / "letters.py").write_text(ENVIRONMENT)
    settings = {"output_dir": "outputs/first", "env": [{"id": "letters.py"}], "eval": {"interval": 2}}
    config = write_config(folder, tiny(), max_steps=2, learning_rate=3e-2, **settings)
    variables = {"MY_URL": "abc", "MY_API_KEY": "sk-1234567890abcdef", "TERCET_HOME": str(folder / "home")}
    rl(*config, cwd=folder, variables=WITHOUT_GPU | variables)
    shutil.copytree(folder / "outputs/first", folder / "original")
    return folder


@pytest.fixture(scope="module")
def page(folder):
    with opened(folder) as page:
        yield page


@pytest.fixture
def copy(folder):
    made = []

    def copy(name):
        made.append(shutil.copytree(folder / "original", folder / "outputs" / name))
        return made[-1]

    yield copy
    for path in made:
        shutil.rmtree(path, ignore_errors=True)


def edit_rows(path, edit):
    path.write_bytes(msgspec.json.Encoder().encode_lines(edit(rows(path))))


def edit_config(run, old, new):
    text = (run / "config.toml").read_text()
    assert old in text
    (run / "config.toml").write_text(text.replace(old, new))


def test_a_run_that_was_no_job_trains_further_under_its_id_with_its_variables_and_no_secret(page, folder):
    show(page, "run", "first")
    for wrong in ("", "2.5", "2"):
        page.get_by_label("Train up to step").fill(wrong)
        page.get_by_role("button", name="Train further").click()
        expect(page.get_by_role("alert")).to_have_text(re.compile("a whole number above 2"))
    page.get_by_label("Train up to step").fill("3")
    page.get_by_role("button", name="Train further").click()
    expect(page.get_by_role("button", name="Train further")).to_have_count(0)
    expect(page.get_by_text("step 3 of 3")).to_be_visible(timeout=90_000)
    assert (Run("first").wait()["state"], Run("first").path) == ("completed", folder / "outputs/first")
    (stored,) = folder.glob("home/variables/*")
    assert '"MY_URL": "abc"' in stored.read_text() and "sk-123" not in stored.read_text()


def test_base_and_trained_replies_stand_side_by_side(page, copy):
    run = copy("tried")
    before, after = (rows(next(run.glob(f"evals/*-eval-step_{step}.jsonl"))) for step in (0, 2))
    changes = sorted(zip(before, after, strict=True), key=lambda pair: -abs(pair[1]["reward"] - pair[0]["reward"]))
    first, last = changes[0]
    api(page, "secret", name="MY_URL", value="abc")
    show(page, "run", "tried", "try")
    expect(page.locator(".changed").first).to_contain_text(first["prompt"][-1]["content"])
    page.get_by_label("Prompt").fill(first["prompt"][-1]["content"])
    page.get_by_role("button", name="Ask both").click()
    for title, rollout in (("Base", first), ("Trained", last)):
        reply = page.locator(".reply", has=page.get_by_role("heading", name=re.compile(f"^{title}"))).locator(".text")
        assert reply.text_content() == rollout["completion"][0]["content"]
    api(page, "secret", name="MY_URL")


def test_an_overlay_names_runs_by_what_differs_and_outlives_a_broken_or_deleted_one(page, folder, copy):
    copy("a")
    edit_config(copy("sweep/1-high/seed-0"), "learning_rate = 0.03", "learning_rate = 0.5")
    (copy("half") / "run.json").unlink()
    gone = copy("gone")
    show(page, "runs")
    for name in ("a", "sweep.1-high.seed-0", "gone"):
        page.get_by_label(f"Overlay {name}", exact=True).check()
    expect(page.get_by_role("link", name="half")).to_have_count(0)
    shutil.rmtree(gone)
    expect(page.get_by_role("link", name="gone")).to_have_count(0)
    page.get_by_label("Overlay a", exact=True).focus()
    copy("late")
    expect(page.get_by_role("link", name="late")).to_be_visible()
    expect(page.get_by_label("Overlay a", exact=True)).to_be_focused()

    page.get_by_role("button", name="Overlay the ticked runs").click()
    expect(page.get_by_role("link", name="learning_rate = 0.5")).to_be_visible()
    expect(page.get_by_text("gone is gone")).to_be_visible()
    chart = page.locator("[aria-label=Reward].drawn")
    chart.hover(position={"x": 150, "y": 70})
    tooltip = page.locator(".bk-Tooltip", has_text="learning_rate = 0.5: mean")
    expect(tooltip).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Overlay a", exact=True)).to_be_checked()
    expect(tooltip).to_have_count(0)


def test_curves_have_true_names_and_rates_that_mean_something(page, copy):
    run = copy("curves")
    more = {"reward/unfiltered": 0.9, "env/other/reward": 0.1, "rollouts/errors": 4, "tokens/sampled": 100}
    edit_rows(
        run / "metrics.jsonl", lambda old: [old[0] | more | {"time/step": 2}, old[1] | more | {"time/step": 2e-4}]
    )
    edit_rows(run / "evals.jsonl", lambda old: [row | {"held_out": False} for row in old])
    show(page, "run", "curves")
    for name in (
        "mean with the skipped examples",
        "other alone",
        "letters.py alone",
        "letters.py, on training examples",
    ):
        expect(page.get_by_text(name)).to_be_visible()
    expect(page.locator("[aria-label=Errors].drawn")).to_be_visible()
    curves = page.evaluate("fetch('/api/curves?id=curves').then((response) => response.json())")
    assert [speed for _, speed in curves["speed/sampled"]] == pytest.approx([50, 100], rel=1e-3)
    assert curves["reward/mean"][0][1] == rows(run / "metrics.jsonl")[0]["reward/mean"]
    page.get_by_role("link", name="Settings").click()
    expect(page.get_by_text("learning_rate = 0.03")).to_be_visible()


def test_a_group_shows_its_failures_whole_characters_and_text_without_a_tokenizer(page, copy, tiny):
    run = copy("group")

    def edit(old):
        first, second, third, *_ = old
        first["prompt"] = [{"role": "user", "content": [{"type": "text", "text": "In parts"}]}]
        first["completion"][0]["content"] = "é as stored"
        first["turns"][0] |= {"sampled_ids": models.tokenizer().encode("é"), "logprobs": [-1.0, -2.0]}
        return [first | {"reward": 0.001}, second | {"reward": 0.003, "error": "it raised"}, third | {"reward": 0.002}]

    edit_rows(run / "rollouts/step_1.jsonl", edit)
    show(page, "run", "group", "rollouts", 1)
    expect(page.get_by_role("cell", name="0.001 to 0.003")).to_be_visible()
    page.get_by_role("link", name="Group 0").click()
    for text in ("1 of this group's rollouts are not here", "it raised"):
        expect(page.get_by_text(text)).to_be_visible()
    expect(page.get_by_text("In parts", exact=True)).to_be_visible()
    expect(page.get_by_title("p = 0.050")).to_have_text("é")  # exp(-1 - 2)

    edit_config(run, str(tiny()), str(run / "moved"))
    page.reload()
    expect(page.get_by_text("é as stored")).to_be_visible()


def test_rollouts_appear_once_their_step_has_them(page, copy):
    run = copy("early")
    (run / "metrics.jsonl").unlink()
    (run / "rollouts/step_1.jsonl").rename(run / "later")
    show(page, "run", "early", "rollouts")
    expect(page.get_by_text("no rollouts yet")).to_be_visible()
    (run / "later").rename(run / "rollouts/step_1.jsonl")
    expect(page.get_by_role("link", name="Group 0")).to_be_visible()


def test_a_download_says_which_step_it_has_or_why_there_is_none(page, copy):
    run = copy("damaged")
    (run / "final/adapter_model.safetensors").write_bytes(b"torn")
    show(page, "run", "damaged")
    page.get_by_role("button", name="Download").click()
    expect(page.get_by_role("alert")).to_have_text(re.compile("final is not as it was written"))

    shutil.rmtree(run / "final")
    (run / "state.json").write_text(json.dumps({"state": "stopped"}))
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert download.value.suggested_filename == "damaged-step-2.zip"
    expect(page.get_by_text("step 2, the last that is saved")).to_be_visible()
