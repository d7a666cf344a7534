"""For a server that replies with random digits. An example is always solved, never solved, or solved by a 5 to 9."""

import asyncio

import verifiers as vf
from datasets import Dataset


def load_environment(size=50, always=0.0, never=0.0, seconds=0.0, fails=0.0, held_out=True, cancels=False, stuck=None):
    async def solved(completion, info):
        if info["row"] == stuck:
            await asyncio.Event().wait()
        if seconds:
            await asyncio.sleep(seconds)
        place = info["row"] % 10 / 10
        if 1 - place <= fails + 1e-9:
            raise asyncio.CancelledError if cancels else KeyError("no such grade")
        return float(place < always or (place >= always + never - 1e-9 and completion[-1]["content"][0] in "56789"))

    def examples(name):
        return Dataset.from_list([{"question": f"{name} {row}", "info": {"row": row}} for row in range(size)])

    rubric = vf.Rubric(funcs=[solved])
    return vf.SingleTurnEnv(
        dataset=examples("Train"), eval_dataset=examples("Eval") if held_out else None, rubric=rubric
    )
