"""Rewards letters. It starts children of its own, and misbehaves once whenever a file in `orders` says how."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import verifiers as vf
from datasets import Dataset

SLEEPER = ["/bin/sh", "-c", "sleep 3600; :"]


def load_environment(orders, size=500, children=False, fatal_row=None, fatal_start=()):
    if children and "LIVE_TAG" in os.environ:  # one leaves our process group, and one our variables
        subprocess.Popen(SLEEPER, start_new_session=True)
        subprocess.Popen([*SLEEPER, os.environ["LIVE_TAG"]], env={})

    def ordered(name):
        with suppress(FileNotFoundError):
            Path(orders, name).unlink()
            return True

    async def letters(completion, info):
        if info["row"] == fatal_row or completion[-1]["content"].startswith(fatal_start) or ordered("exit"):
            print("the environment's last words", flush=True)
            os._exit(3)
        if ordered("await"):
            await asyncio.Event().wait()
        if ordered("thread"):
            await asyncio.to_thread(time.sleep, 10**6)
        if ordered("block"):
            time.sleep(10**6)
        return sum(each.isascii() and each.isalnum() and each > "4" for each in completion[-1]["content"]) / 12

    def examples(name, size):
        return Dataset.from_list([{"question": f"{name} {row}", "info": {"row": row}} for row in range(size)])

    return vf.SingleTurnEnv(
        dataset=examples("Example", size), eval_dataset=examples("Held out", 8), rubric=vf.Rubric(funcs=[letters])
    )
