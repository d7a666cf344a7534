"""The form for a new run, and the secrets, in a real browser."""

import re
import tomllib
import zipfile

import pytest
from playwright.sync_api import expect

from rl import Run
from support.page import api, opened
from support.runs import TASK, rl, write_config
from support.stand_ins import chat_model

TABLE = "Frage,Antwort\n" + "".join(f"Example {number},a\n" for number in range(30))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("wizard")


@pytest.fixture(scope="module")
def shared_page(folder):
    with opened(folder) as page:
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.evaluate("localStorage.clear(), sessionStorage.clear(), location.hash = '#/new'")
    shared_page.reload()
    return shared_page


def step(page, name):
    link = page.get_by_role("link", name=re.compile(rf"\d. {name}"))
    link.click()
    expect(link).to_have_attribute("aria-current", "page")


def field(page, label):
    return page.get_by_label(re.compile(f"^{label}"))


def upload(page, label, name, text):
    field(page, label).set_input_files({"name": name, "mimeType": "text/plain", "buffer": text.encode()})


def fill_in(page, model, name="a.csv"):
    step(page, "Dataset")
    upload(page, "File", name, TABLE)
    expect(page.get_by_role("option", name="Frage").first).to_be_attached()
    field(page, "Prompt column").select_option("Frage")
    field(page, "Answer column").select_option("Antwort")
    expect(page.get_by_role("cell", name="Example 0")).to_be_visible()
    step(page, "Model")
    for label, value in {"Model": model, "Examples a step": 2, "Tokens a reply": 4, "Tokens a rollout": 1024}.items():
        field(page, label).fill(str(value))


def test_each_wrong_value_gets_a_message_at_its_field(page, tiny, folder):
    def refused(label, value, message):
        control = field(page, label)
        before = control.input_value()
        control.fill(str(value))
        expect(control.locator("..").locator(".problem")).to_have_text(message, timeout=30_000)
        control.fill(before)

    fill_in(page, tiny())
    refused("Tokens a rollout", 10**9, "It must be at most 16,777,216.")
    refused("Tokens a rollout", 10**6, re.compile("This model takes at most"))
    refused("Model", folder, "This folder holds no model in safetensors.")
    refused("Examples a step", 2.5, "It must be a whole number.")
    refused("Learning rate", "0,001", re.compile("finite number"))
    refused("Teacher", "./nowhere", "There is no such folder.")
    expect(page.locator(".problem")).to_have_count(0)
    step(page, "Dataset")
    for percent, message in ((100, "less than 100"), (-10, "at least 0"), (500, "less than 100")):
        refused("Held out", percent, f"It must be {message}.")
    step(page, "Search")
    field(page, "Search tools").select_option("keyword")
    refused("Turns at most", 2.5, "It must be a whole number.")
    step(page, "Rewards")
    refused("Weight of exact", -1, "It must be at least 0.")
    field(page, "Weight of judge").fill("1")
    expect(field(page, "Endpoint").locator("..").locator(".problem")).to_have_text("Fill this in.")

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("[...document.querySelectorAll('html, .card')].every((e) => e.scrollWidth <= e.clientWidth)")
    page.set_viewport_size({"width": 1320, "height": 900})
    step(page, "Launch")
    expect(page.get_by_text("Endpoint: Fill this in.")).to_be_visible()
    expect(page.get_by_role("button", name="Launch")).to_have_count(0)


def test_a_second_tab_loses_nothing_of_the_first(page):
    field(page, "System prompt").fill("first")
    with page.context.new_page() as other:
        other.goto(page.url)
        expect(field(other, "System prompt")).to_have_value("first")
        field(other, "System prompt").fill("second")
    page.reload()
    expect(field(page, "System prompt")).to_have_value("first")


def test_a_smoke_result_shows_rollouts_and_belongs_to_what_it_tested(page, tiny):
    fill_in(page, tiny())
    step(page, "Search")
    field(page, "Search tools").select_option("keyword")
    for text in ("An old text", "The corrected text"):
        upload(page, "Documents", "notes.txt", text)
        expect(page.get_by_role("progressbar")).to_have_count(0)
    upload(page, "Documents", "empty.txt", " \n")
    expect(page.locator("#notice")).to_have_text("empty.txt is empty.")
    expect(page.get_by_role("button", name="Remove")).to_have_count(1)

    step(page, "Launch")
    page.get_by_role("button", name="Smoke test").click()
    finding = page.get_by_text(re.compile(r"No rollout called a tool. \d+% were cut off"))
    expect(finding).to_be_visible(timeout=120_000)
    expect(page.locator(".smoke .completion").first).to_contain_text("Example")
    expect(page.locator(".smoke .good")).to_have_count(0)
    api(page, "secret", name="NEW_KEY", value="anything")
    expect(finding).to_have_count(0)
    api(page, "secret", name="NEW_KEY")
    expect(finding).to_be_visible()

    step(page, "Dataset")
    upload(page, "Another file", "a.csv", TABLE + "One more,b\n")
    expect(page.get_by_text("has 31 rows")).to_be_visible()
    step(page, "Launch")
    with page.expect_response("**/smoke_state") as state:
        pass
    assert state.value.json() == {}


def test_a_smoke_test_waits_for_the_devices_can_be_cancelled_and_blames_a_judges_key(page, tiny, folder):
    config = write_config(folder, tiny(), {"seconds": 600}, max_steps=1)
    job = Run(re.search(r'"id": "(.*)"', rl("submit", *config, "--json").stdout)[1])
    with chat_model(lambda messages: 401) as url:
        try:
            fill_in(page, tiny())
            step(page, "Rewards")
            for label, value in {"Weight of judge": "1", "Endpoint": url, "Judge": "any"}.items():
                field(page, label).fill(value)
            step(page, "Launch")
            page.get_by_role("button", name="Smoke test").click()
            expect(page.get_by_text(f"waiting for job {job.id} to end")).to_be_visible(timeout=30_000)
            page.get_by_role("button", name="Cancel").click()
            expect(page.locator(".smoke")).to_be_empty(timeout=30_000)
        finally:
            job.stop()
        page.get_by_role("button", name="Smoke test").click()
        expect(page.locator(".smoke .bad").first).to_contain_text("refused its credentials", timeout=120_000)


def test_an_export_keeps_the_files_name_and_runs_from_another_folder(page, folder, tiny, tmp_path):
    (folder / "my model").symlink_to(tiny())
    fill_in(page, "my model", "Capitals Q3 (final).csv")
    field(page, "Teacher").fill("my model")
    step(page, "Launch")
    expect(page.get_by_text(f"change those: {folder / 'my model'}")).to_have_count(2)  # also in the file
    expect(page.get_by_text("A step has 2 examples with one rollout each.")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name=".toml").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    assert (tmp_path / "data/Capitals Q3 (final).csv").read_text() == TABLE
    assert "nothing was trained" in rl("@", *tmp_path.glob("*.toml"), "--dry-run", cwd=tmp_path).stdout

    (folder / "environments").mkdir()
    (folder / "environments/mine.py").symlink_to(TASK)
    step(page, "Task")
    field(page, "What to train on").select_option("environment")
    field(page, "Environment").fill("mine")
    step(page, "Launch")
    assert tomllib.loads(page.locator("pre.card").text_content())["env"][0]["id"] == TASK


def test_a_large_file_is_previewed_at_once_and_its_check_can_be_cancelled(page, tiny):
    step(page, "Dataset")
    upload(page, "File", "large.csv", "question,answer\n" + "".join(f"Example {n},a\n" for n in range(60_000)))
    expect(page.get_by_text("of its first 2000 rows")).to_be_visible()
    step(page, "Launch")
    expect(page.get_by_text("Checking the settings and every row")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("button", name="Check again")).to_be_visible(timeout=30_000)


def test_enter_sets_a_secret_and_removing_one_asks_first(page):
    page.get_by_role("link", name="Secrets").click()
    field(page, "Name").fill("A_KEY")
    field(page, "Value").fill("hunter2hunter2")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Remove").click()  # a dialog is dismissed by default
    page.reload()
    expect(page.get_by_role("cell", name="A_KEY")).to_be_visible()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Remove").click()
    expect(page.get_by_text("None is set.")).to_be_visible()
