import pytest

from rl_core.errors import InputError
from rl_core.plugins import PluginSource, bind, split_at_commas

TEXT = """from __future__ import annotations
from typing import Literal

def mine(groups, need, pair: tuple[float, float] = (0, 1), mode: Literal["é"] = "é", scale: float = 1.0):
    return need, mode, scale
"""


def load(name, **args):
    source = PluginSource.find("advantage", name)
    return bind("advantage", source.load(source.read()), args, inputs=("groups",))


@pytest.mark.parametrize("data", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_file_loads_as_editors_save_it(tmp_path, data):
    (tmp_path / "my file.py").write_bytes(data)
    assert load(f"{tmp_path}/my file.py:mine", need=3, pair=[1, 2], scale=2)([]) == (3, "é", 2)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("maen", {}, 'Did you mean "mean"'),
        ("a.py", {}, "Name the function too"),
        ("b.py:mine", {}, "there is no file"),
        ("no_such_module:mine", {}, "no module"),
        ("a.py:mien", {}, 'Did you mean "mine"'),
        ("broken.py:mine", {}, "line 1"),
        ("a.py:mine", {}, "missing a required argument: 'need'"),
        ("a.py:mine", {"need": 1, "scale": "2"}, "advantage.args.scale"),
        ("mean", {"weight": 1}, "It takes none"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, monkeypatch, name, args, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "nothing")  # so that sys.path is put back
    (tmp_path / "a.py").write_text(TEXT, encoding="utf-8")
    (tmp_path / "broken.py").write_text("def mine(:\n")
    with pytest.raises(InputError, match=message):
        load(name, **args)


def test_lists_and_tables_keep_their_commas():
    assert split_at_commas("a, b=[1,2],{c={d=1,e=2},f=3}") == ["a", "b=[1,2]", "{c={d=1,e=2},f=3}"]
