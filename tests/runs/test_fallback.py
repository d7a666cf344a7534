"""A vLLM that cannot start. It is a stand-in package, which the run's own interpreter finds first."""

import os
import sys

import pytest

from support.runs import WITHOUT_GPU, assert_engines_agree, rl, rows, write_config


@pytest.fixture
def broken(tmp_path):
    """The [inference] table and the variables that lead to it."""
    (package := tmp_path / "site/vllm").mkdir(parents=True)
    (package / "__init__.py").write_text("raise RuntimeError('no kernel image is available')")
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    search_path = os.pathsep.join([str(package.parent), os.environ["PYTHONPATH"]])
    return {"python": str(python)}, WITHOUT_GPU | {"PYTHONPATH": search_path}


def test_the_embedded_engine_takes_over_and_the_run_says_why_then_and_at_its_end(broken, tiny, tmp_path):
    inference, variables = broken
    said = rl(*write_config(tmp_path, tiny(), inference=inference), variables=variables).stdout
    assert said.index("no kernel image") < said.index("goes on with the embedded engine") < said.index("step 1/4")
    assert "vLLM failed to start, so the embedded engine sampled" in said.splitlines()[-1]
    assert_engines_agree(rows(tmp_path / "run/metrics.jsonl"))


@pytest.mark.parametrize("stated", [{"backend": "vllm"}, {"args": ["--enforce-eager"]}], ids=["backend", "args"])
def test_a_vllm_that_was_asked_for_is_not_replaced(stated, broken, tiny, tmp_path):
    inference, variables = broken
    done = rl(*write_config(tmp_path, tiny(), inference=inference | stated), variables=variables, status=1)
    assert "no kernel image" in done.stderr
    assert "goes on with" not in done.stdout
