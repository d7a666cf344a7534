"""The teacher's connection, against the real engines."""

import json
import shutil
from contextlib import AsyncExitStack
from unittest.mock import Mock

import pytest

from orchestrator.algorithm import teacher_endpoint
from orchestrator.algorithm.teacher import connect_teacher
from orchestrator.chat.template import ChatTemplate
from rl_core.config import Config
from rl_core.errors import InputError, RunError
from support.servers import url_of


async def connect(stack, url, teacher, student):
    settings = {"model": str(teacher), "client": {"base_url": url}}
    config = Config(model=str(student), env=[{"id": "e"}], loss={"name": "opd"}, teacher=settings)
    return await connect_teacher(config, Mock(), Mock(chat=ChatTemplate(str(student))), stack, must_score=True)


async def test_a_teacher_in_whose_tokenizer_two_tokens_have_changed_places_is_refused(server, tiny, tmp_path):
    student = shutil.copytree(tiny(), tmp_path / "student")
    tokenizer = json.loads((student / "tokenizer.json").read_text("utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (student / "tokenizer.json").write_text(json.dumps(tokenizer))
    async with AsyncExitStack() as stack:
        url = stack.enter_context(url_of(server))
        assert (await connect(stack, url, tiny(), tiny())).greedy.max_seq_len == 256
        with pytest.raises(InputError, match="another tokenizer"):
            await connect(stack, url, tiny(), student)
        with pytest.raises(InputError, match="no model of that name"):
            await connect(stack, url, "other", tiny())


async def test_an_endpoint_that_stays_away_is_named(started, tiny, monkeypatch):
    monkeypatch.setattr(teacher_endpoint, "OUTAGE_SECONDS", 0)
    monkeypatch.setattr("rl_core.network.client.KEEPALIVE_SECONDS", 0)  # an open connection would outlive its server
    async with AsyncExitStack() as stack:
        with url_of(started(backend="embedded")) as url:
            teacher = await connect(stack, url, tiny(), tiny())
        with pytest.raises(RunError, match=f'the teacher ".*" at {url} has failed'):
            await teacher.greedy.score(0, [1, 2, 3], 1)
