import re
import subprocess
import sys

from support.runs import ROOT


def test_the_reference_is_that_of_the_schema():
    written = subprocess.check_output([sys.executable, ROOT / "scripts/config_reference"], encoding="utf-8")
    assert (ROOT / "docs/reference.md").read_text("utf-8") == written, "scripts/config_reference > docs/reference.md"


def test_every_link_between_pages_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                page,
                anchor,
            )
