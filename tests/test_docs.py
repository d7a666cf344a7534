"""Checks that the generated page is current, and that every link and every mention of a page leads somewhere."""

import re
import subprocess
import sys

from support.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]


def anchors_of(page):
    """Returns the anchors that GitHub gives to a page's headings."""
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_is_that_of_the_schema():
    page = "docs/reference/config.md"
    written = subprocess.check_output([sys.executable, ROOT / "scripts/config_reference"], encoding="utf-8")
    assert (ROOT / page).read_text("utf-8") == written, f"scripts/config_reference > {page}"


def test_every_link_between_pages_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                assert anchor in anchors_of(target), (page, file, anchor)


def test_every_page_that_the_code_names_exists():
    mentions = []
    for folder in ("src", "scripts", "configs"):
        for file in (ROOT / folder).rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                text = file.read_text("utf-8", errors="replace")
                mentions += [(file, page) for page in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", text)]
    assert mentions
    for file, page in mentions:
        assert (ROOT / page).is_file(), (file, page)
