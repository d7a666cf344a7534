"""A chat borrows a rollout of a real environment, which runs the tools and scores nothing."""

import asyncio

from orchestrator.envs.client import EnvClient
from orchestrator.generation.conversation import chat_in
from orchestrator.worker.protocol import Load, Reply
from rl_core.config import Env
from rl_core.events import Reporter
from support.runs import env
from support.scripted import call


async def test_the_environments_tools_answer_the_models_calls(tmp_path):
    settings = Env(**env("episodes", kind="tool"), system_prompt="Use tools.")
    load = Load(settings.id, settings.args)
    client = EnvClient(settings, load, tmp_path / "log", str(tmp_path), 0, Reporter(tmp_path / "events", "test"))
    script, requests = [call("echo", x="hi"), {"role": "assistant", "content": "It said hi!"}], []

    async def model(request, history):
        requests.append(request)
        return Reply(request.call, script[len(history)], "stop", [1], [2], [-1.0])

    serving = asyncio.create_task(client.serve())
    try:
        _, result, last = await chat_in(client, [{"role": "user", "content": "Echo hi"}], model)
    finally:
        serving.cancel()
        client.close()
    assert (result["role"], result["content"], last.message["content"]) == ("tool", "hi!", "It said hi!")
    assert [message["content"] for message in requests[1].messages] == ["Use tools.", "Echo hi", "", "hi!"]
    assert requests[0].tools[0]["function"]["name"] == "echo"
