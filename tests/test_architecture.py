"""The architecture page tells the truth, and the source keeps the shape that the page describes."""

import ast
import re
import subprocess
import sys
from collections import Counter

from support.runs import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")
MODULES = {path: ast.parse(path.read_bytes()) for path in (ROOT / "src").rglob("*.py")}


def test_the_page_shows_the_three_loops_as_they_are_and_each_fits_on_a_screen():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/print_loops"], encoding="utf-8")
    assert printed == PAGE, "run scripts/print_loops --write"
    loops = re.findall(r"```python\n# \S+\.py, .*?\n(.*?)```", PAGE, re.DOTALL)
    assert [5 < loop.count("\n") <= 30 for loop in loops] == [True] * 3


def test_every_file_that_the_pages_name_exists():
    pages = PAGE + (ROOT / "docs/development.md").read_text("utf-8")
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", pages)
    in_run_folder = {"weights/", "rollouts/", "final/"}
    assert len(paths) > 50
    for path in set(paths) - in_run_folder:
        assert any((ROOT / parent / path).exists() for parent in ("src", "tests", ".")), path


def test_no_folder_is_a_heap_and_every_module_says_what_it_is_for():
    files_in_folder = Counter(path.parent for path in MODULES if path.name != "__init__.py")
    assert [folder for folder, count in files_in_folder.items() if count > 15] == []
    assert [path for path, module in MODULES.items() if not ast.get_docstring(module)] == []


def test_no_two_classes_share_a_name():
    nodes = [node for module in MODULES.values() for node in ast.walk(module)]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
