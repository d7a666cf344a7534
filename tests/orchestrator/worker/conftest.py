import asyncio
from contextlib import asynccontextmanager

import pytest

from orchestrator.envs.client import EnvClient
from orchestrator.worker.protocol import Load
from rl_core.config import Env
from rl_core.events import Reporter


@pytest.fixture
def start_worker(tmp_path):
    """Returns a context manager that starts a real worker for an [[env]] entry, and yields the client of it."""

    @asynccontextmanager
    async def start(entry):
        env = Env(**entry)
        load = Load(env.id, env.args, model="model", timeout=env.timeout)
        reporter = Reporter(tmp_path / "events.jsonl", "orchestrator")
        client = EnvClient(env, load, tmp_path / "env.log", str(tmp_path), 0, reporter)
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(client.serve())
            try:
                yield client
            finally:
                serving.cancel()
                client.close()

    return start
