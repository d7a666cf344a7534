"""This environment chats for many turns, and reports the tokens that it has seen in each."""

import json
import zlib

import verifiers as vf
from datasets import Dataset


def checksum(turns):
    """Takes a list with each turn's prompt ids, sampled ids and logprobs."""
    return zlib.crc32(json.dumps(turns).encode())


class LongChat(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        return [vf.UserMessage(content=f"Turn {len(state['trajectory'])}. " + "Go on. " * 100)]


def load_environment(turns):
    def tokens_seen(state):
        tokens = [step["tokens"] for step in state["trajectory"]]
        return checksum([[each["prompt_ids"], each["completion_ids"], each["completion_logprobs"]] for each in tokens])

    rubric = vf.Rubric(funcs=[tokens_seen], weights=[0])
    return LongChat(dataset=Dataset.from_list([{"question": "Begin"}]), rubric=rubric, max_turns=turns)
