"""This environment suits a server that replies with random digits.

Of every ten rows, the first are always solved (the share `always`), the next never (`never`), and the rest by a reply
that starts with 5 to 9. On the last rows (`fails`), the reward function raises.
"""

import asyncio

import verifiers as vf
from datasets import Dataset


def load_environment(size=50, always=0.0, never=0.0, seconds=0.0, fails=0.0, held_out=True, cancels=False, stuck=None):
    async def solved(completion, info):
        if info["row"] == stuck:
            await asyncio.Event().wait()
        if seconds:
            await asyncio.sleep(seconds)
        position = info["row"] % 10 / 10
        if 1 - position <= fails + 1e-9:
            raise asyncio.CancelledError if cancels else KeyError("no such grade")
        if position < always:
            return 1.0
        if position < always + never - 1e-9:
            return 0.0
        return float(completion[-1]["content"][0] in "56789")

    def examples(name):
        return Dataset.from_list([{"question": f"{name} {row}", "info": {"row": row}} for row in range(size)])

    rubric = vf.Rubric(funcs=[solved])
    return vf.SingleTurnEnv(
        dataset=examples("Train"), eval_dataset=examples("Eval") if held_out else None, rubric=rubric
    )
