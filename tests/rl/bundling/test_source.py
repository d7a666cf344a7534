"""What a script defines must give the same value when it is rebuilt from the bundle, in a process that never ran it."""

import subprocess
import sys

import pytest

CASES = {
    "a cycle through a subclass": "class A:\n def f(self): return B().g\nclass B(A):\n g = 3\n"
    "def probe(): return A().f()",
    "decorators and dataclasses": "import functools\nfrom dataclasses import dataclass, field\nN = 2\n"
    "@dataclass\nclass P:\n xs: list = field(default_factory=lambda: [N])\n"
    "def twice(f):\n @functools.wraps(f)\n def g(): return f() * N\n return g\n"
    "@twice\ndef one(): return P().xs\n@functools.cache\ndef probe(): return one()",
    "a closure": "def make(k):\n def probe(): return k + 1\n return probe\nprobe = make(4)",
    "values and aliases": "import os.path, xml.dom\nfrom math import floor as down\nfrom typing import Any, Optional\n"
    "def a(): return 1\nT = {'f': a, 's': {1}, 't': (float('inf'),)}\nb = a\n"
    "def probe(x: Optional[Any] = 2.5): return T['f'](), T['s'], T['t'], b(), down(x), xml.dom.XML_NAMESPACE",
    "a later definition": "def v(): return 1\nclass K:\n x = 1\ndef v(): return 2\nclass K:\n x = 2\n"
    "def probe(): return v(), K.x",
    "postponed annotations": "from __future__ import annotations\ndef probe(x: Nowhere = 1): return x",
    "a method of a module's object": "from random import choice\ndef probe(): return choice([1])",
    "defaults as they were": "fs = []\nfor n in (10, 20):\n def r(n=n, *, m=n): return n + m\n fs.append(r)\n"
    "def probe(): return [f() for f in fs]",
    "two from one factory": "k = 99\ndef make(k):\n def r(j=k): return k + j\n return r\na, b = make(1), make(2)\n"
    "def probe(): return a(), b(), k",
    "a wrapper applied by a call": "import functools\ndef deco(f):\n @functools.wraps(f)\n def g(): return f() + 1\n"
    " return g\ndef plain(): return 1\nw = deco(plain)\ndef probe(): return w(), w.__name__, plain()",
    "a registry": "R = []\ndef register(f):\n R.append(f)\n return f\n@register\ndef a(): return 1\n"
    "def probe(): return [f() for f in R], a()",
    "attributes and aliases": "class K:\n w = 1\nK.w = 5\ndef f(): pass\nf.weight = 3\nA = []\nB = A\n"
    "def probe():\n A.append(1)\n return K.w, f.weight, B, __file__",
    "common objects": "import functools, logging, numpy\nL, N = logging.getLogger('a'), numpy.float64(2)\n"
    "P = functools.partial(max, 3)\ndef probe(): return L.name, N, P(1)",
    "lambdas on one line": "K = 5\nfs = [lambda x=1: x + K, lambda x=2: x * K, lambda: 7, lambda: 8]\n"
    "def probe(): return [f() for f in fs]",
    "lambdas within lambdas": "add = lambda a: lambda b: a + b\none = add(1)\n"
    "gs = [lambda n=n: [m for m in range(n)] for n in (1, 2)]\nprobe = lambda: (one(2), add(3)(4), [g() for g in gs])",
    "an enum": "import enum\nclass C(enum.Enum):\n R = 1\ndef probe(): return C.R.value",
}
WRITE = """
from rl.bundling.source import SourceWriter
_writer = SourceWriter()
_name = _writer.expression(probe, "probe")
open("rebuilt.py", "x").write(_writer.text() + f"print({_name}())")
print(probe())
"""


def run(folder, name):
    return subprocess.run([sys.executable, name], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("case", CASES)
def test_it_is_rebuilt(case, tmp_path):
    (tmp_path / "script.py").write_text(CASES[case] + WRITE)
    original, rebuilt = run(tmp_path, "script.py"), run(tmp_path, "rebuilt.py")
    assert (original.stderr, rebuilt.stderr, rebuilt.stdout) == ("", "", original.stdout)


def test_an_object_that_is_not_plain_is_named_with_its_user(tmp_path):
    (tmp_path / "script.py").write_text("thing = object()\ndef probe(): return thing" + WRITE)
    assert '"thing", which probe uses, is of type object' in run(tmp_path, "script.py").stderr


def test_a_helpers_own_imports_are_found_and_a_change_to_one_is_refused(tmp_path):
    (tmp_path / "consts.py").write_text("LIMIT = 1")
    (tmp_path / "helper.py").write_text("from consts import LIMIT")
    script = "import helper, consts\nconsts.LIMIT = 2\ndef probe(): return helper.LIMIT"
    (tmp_path / "script.py").write_text(script + WRITE)
    assert "consts.LIMIT is set in your script" in run(tmp_path, "script.py").stderr


def test_a_key_from_a_variable_is_not_written_down(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "hunter2hunter2")
    (tmp_path / "script.py").write_text("import os\nK = os.environ['JUDGE_KEY']\ndef probe(): return K" + WRITE)
    assert run(tmp_path, "script.py").stdout == run(tmp_path, "rebuilt.py").stdout == "hunter2hunter2\n"
    assert "hunter2" not in (tmp_path / "rebuilt.py").read_text()


@pytest.mark.tier(2)
def test_tercets_own_classes_are_written_by_their_public_names(tmp_path):
    script = (
        "from rl_envs._search import Corpus, SearchEnv\nfrom trainer.losses.api import LossBatch\n"
        "class Mine(SearchEnv): pass\nCORPUS = Corpus(['Rome'])\n"
        "def probe(): return Mine.__name__, len(CORPUS.documents), LossBatch.__name__"
    )
    (tmp_path / "script.py").write_text(script + WRITE)
    assert run(tmp_path, "script.py").stdout == run(tmp_path, "rebuilt.py").stdout == "('Mine', 1, 'LossBatch')\n"
    text = (tmp_path / "rebuilt.py").read_text()
    assert all(name in text for name in ("from rl import SearchEnv", "rl:Corpus", "from trainer.losses import Loss"))
    assert "rl_envs" not in text and "losses.api" not in text
