"""These classic environments take several turns, and their reward varies with any text."""

import zlib

import verifiers as vf
from datasets import Dataset


class Talk(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        return [vf.UserMessage(content="And?")]


class Forgetful(Talk):
    async def get_prompt_messages(self, state):
        return [vf.UserMessage(content=f"Turn {len(state['trajectory'])}")]


def echo(x: str) -> str:
    """Echoes."""
    return f"{x}!"


def load_environment(kind):
    def arbitrary(completion):
        return zlib.crc32(str(completion).encode()) / 2**32

    common = {"dataset": Dataset.from_list([{"question": "Go"}] * 20), "rubric": vf.Rubric(funcs=[arbitrary])}
    if kind == "tool":
        return vf.ToolEnv(tools=[echo], max_turns=2, **common)
    environment_class = {"talk": Talk, "forgetful": Forgetful}[kind]
    return environment_class(max_turns=3, **common)
