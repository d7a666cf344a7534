import functools
import os
import sys
from contextlib import ExitStack

import pytest

# Tiny models gain nothing from threads, and with two tests at once, more threads than cores are many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Container images often forbid caching bytecode, and every import then takes three times as long.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

pytest_plugins = ["support.tiers"]


@pytest.fixture
def fresh_processes(monkeypatch):
    """The test's processes start as a user's do, and not from the fork server."""
    monkeypatch.delenv("FORKSERVER")


@pytest.fixture(autouse=True, scope="session")
def no_settings_from_the_shell(tmp_path_factory):
    os.environ["TERCET_HOME"] = str(tmp_path_factory.mktemp("home"))
    for name in [name for name in os.environ if name.startswith("RL_")]:
        del os.environ[name]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is the folder of a tiny random model."""
    from rl_checks.models import build

    return functools.cache(lambda kind="llama": build(kind, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def adapter(tiny, tmp_path_factory):
    """adapter("llama", seed) is the folder of a random adapter for that model."""
    from rl_checks.models import random_adapter

    return functools.cache(
        lambda kind="llama", seed=0: random_adapter(tiny(kind), tmp_path_factory.mktemp("adapter"), seed)
    )


@pytest.fixture(scope="session")
def vllm_python():
    from support.tiers import VLLM_PYTHON

    if not VLLM_PYTHON.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("real vLLM is tested after scripts/install_vllm_cpu")
    return str(VLLM_PYTHON)


@pytest.fixture(scope="session")
def on_vllm(vllm_python):
    """The [inference] table for real vLLM. It is named, so no other engine can stand in for it."""
    return {"backend": "vllm", "python": vllm_python}


@pytest.fixture(scope="session")
def verifiers_04():
    """An interpreter that has verifiers 0.4.0, and neither torch nor Tercet."""
    from rl_core import interpreters
    from rl_core.config import Env

    built = interpreters.for_env(Env(id="unused", verifiers="0.4.0"))
    built.build("verifiers_04", print)
    return built.python


@pytest.fixture(scope="session")
def started(tiny, tmp_path_factory):
    """Starts each engine once: a parametrised fixture would start it again for every file."""
    from support.servers import serve

    with ExitStack() as stack:
        yield functools.cache(
            lambda **inference: stack.enter_context(serve(tiny(), tmp_path_factory.mktemp("server"), **inference))
        )


@pytest.fixture(scope="module", params=["embedded", "vllm"])
def server(request, started):
    """The address of each engine in turn, serving tiny("llama")."""
    settings = {"python": request.getfixturevalue("vllm_python")} if request.param == "vllm" else {}
    return started(backend=request.param, **settings)


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    import torch.distributed as dist

    from trainer import distributed

    distributed.join("cpu", str(tmp_path_factory.mktemp("ranks") / "meeting"))
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """seeing("idefics3") is the folder of a tiny random vision model, and that of a random adapter for it."""
    from support import vision

    def build(kind="idefics3"):
        model = vision.build(kind, tmp_path_factory.mktemp("vision"))
        return model, vision.random_adapter(model, tmp_path_factory.mktemp("adapter"))

    return functools.cache(build)
