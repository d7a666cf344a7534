import re
import socket

import pytest

from rl_envs import math_python
from rl_envs._sandbox import Sandbox
from support.scripted import call, play

PROGRAMS = {
    "times": "a, b, c = n; print(a * b - c)",
    "least common": "print(next(m for m in range(n[0], 10**9, n[0]) if m % n[1] == 0))",
    "digits": "print(sum(map(int, str(n[0] ** n[1]))))",
    "divisible": "print(sum(k % n[2] == 0 or k % n[3] == 0 for k in range(1, n[1] + 1)))",
    "power": "print(n[0] ** n[1] % n[2])",
    "coins": "f = lambda t, c: t % c[0] == 0 if len(c) == 1 else sum(f(r, c[:-1]) for r in range(t, -1, -c[-1]))\n"
    "print(f(n[4], n[:4]))",
    "Let": "x = [n[1], n[3]]\nwhile len(x) < n[7]: x.append(n[4] * x[-1] + x[-2])\nprint(x[-1] % n[8])",
    "remainder": "print(n[0] % n[1])",
}


@pytest.fixture(scope="module")
def sandbox():
    try:
        return Sandbox(seconds=20, megabytes=256)
    except OSError as error:
        return pytest.skip(str(error))


async def test_a_player_who_programs_earns_full_reward_on_every_kind_of_problem(sandbox):
    kinds = set()

    def program(messages):
        question = messages[-1]["content"]
        kind = next(word for word in PROGRAMS if word in question)
        kinds.add(kind)
        return call("python", code=f"n = {list(map(int, re.findall('[0-9]+', question)))}\n{PROGRAMS[kind]}")

    environment = math_python.load_environment(difficulty="all")
    for row in range(30):
        perfect = [program, lambda messages: f"<answer>{messages[-1]['content']}</answer>"]
        right, wrong = await play(environment, perfect, ["<answer>-1</answer>"], row=row)
        assert (right.reward, wrong.reward) == (1, 0), right
    assert kinds == PROGRAMS.keys()
    assert not set(environment.dataset["question"]) & set(environment.eval_dataset["question"])


async def test_the_code_has_python_and_sympy(sandbox):
    assert await sandbox.run("import sympy, fractions, decimal; print(sympy.prime(100), 'é')") == "541 é"


async def test_the_code_sees_no_file_or_variable_of_the_user(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    (tmp_path / "mine").write_text("hunter2")
    for path in (tmp_path / "mine", __file__):
        assert "FileNotFoundError" in await sandbox.run(f"open({str(path)!r})")
    assert "hunter2" not in await sandbox.run("import os; print(os.environ)")
    assert "Read-only" in await sandbox.run("open('/new', 'w')")


async def test_the_code_reaches_no_network(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as mine:
        assert "Error" in await sandbox.run(f"import socket; socket.create_connection({mine.getsockname()})")


async def test_time_memory_processes_and_output_are_limited(sandbox):
    assert await Sandbox(seconds=0.5, megabytes=256).run("while True: pass") == "[stopped after 0.5 seconds]"
    assert await sandbox.run("bytearray(300 * 2**20)") == "MemoryError"
    assert "ValueError" in await sandbox.run("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
    assert "PermissionError" in await sandbox.run("import os; os.fork()")
    assert await sandbox.run("while True: print(end='x')") == "x" * 2000 + "\n[stopped: too much output]"


def test_without_a_sandbox_it_refuses(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(OSError, match="install bubblewrap"):
        math_python.load_environment()
