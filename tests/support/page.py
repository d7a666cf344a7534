"""`rl ui` as a process, and Debian's Chromium on it."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from support.runs import COMMAND, WITHOUT_GPU

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def served(folder):
    """Yields the link that it prints."""
    variables = os.environ | WITHOUT_GPU
    with subprocess.Popen(
        [*COMMAND, "ui", "--port", "0"], cwd=folder, env=variables, stdout=subprocess.PIPE, text=True
    ) as ui:
        try:
            yield ui.stdout.readline().split()[1]
        finally:
            ui.terminate()


@contextmanager
def browsing(link):
    """Fails on any error in a script, and on any request that leaves the server."""
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        page, faults = browser.new_context(viewport={"width": 1320, "height": 900}).new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda each: faults.extend([each.url] * (link.partition("/?")[0] not in each.url)))
        page.set_default_timeout(60_000)
        expect.set_options(timeout=20_000)
        yield page
        assert not faults


@contextmanager
def opened(folder):
    """Yields the page of a server whose jobs and secrets are in folder/home."""
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the page is tested in Chromium")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERCET_HOME", str(folder / "home"))
        with served(folder) as link, browsing(link) as page:
            page.goto(link)
            yield page


def api(page, route, **fields):
    page.evaluate("([name, body]) => fetch(`/api/${name}`, { method: 'POST', body })", [route, json.dumps(fields)])


def show(page, *parts):
    page.evaluate("hash => (location.hash = hash)", "#/" + "/".join(map(str, parts)))
