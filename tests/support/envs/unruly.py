"""Rewards letters and the digits 5 to 9. It can start children, and misbehaves once for each file in `orders`."""

import asyncio
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import verifiers as vf
from datasets import Dataset

SLEEPER = ["/bin/sh", "-c", "sleep 3600; :"]


def load_environment(orders, size=500, children=False, fatal_row=None, fatal_start=(), fatal_together=False):
    if children and "LIVE_TAG" in os.environ:  # one leaves our process group, and one our variables
        subprocess.Popen(SLEEPER, start_new_session=True)
        subprocess.Popen([*SLEEPER, os.environ["LIVE_TAG"]], env={})

    def take_order(name):
        """Returns whether a file asks for this misbehaviour, and deletes the file."""
        with suppress(FileNotFoundError):
            Path(orders, name).unlink()
            return True
        return False

    async def letters(completion, info):
        reply = completion[-1]["content"]
        if info["row"] == fatal_row or reply.startswith(fatal_start) or take_order("exit"):
            print("the environment's last words", flush=True)
            os._exit(3)
        if take_order("await"):
            await asyncio.Event().wait()
        if take_order("thread"):
            await asyncio.to_thread(time.sleep, 10**6)
        if take_order("block"):
            time.sleep(10**6)
        rewarded = [each for each in reply if each.isascii() and each.isalnum() and each > "4"]
        return len(rewarded) / 12

    def compare(completions):
        if len(completions) > 1:
            print("the group was too much", flush=True)
            os._exit(3)
        return [0.0] * len(completions)

    def examples(name, size):
        return Dataset.from_list([{"question": f"{name} {row}", "info": {"row": row}} for row in range(size)])

    rubric = vf.Rubric(funcs=[letters, compare] if fatal_together else [letters])
    return vf.SingleTurnEnv(dataset=examples("Example", size), eval_dataset=examples("Held out", 8), rubric=rubric)
