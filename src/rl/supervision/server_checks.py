"""Asks inference servers how they are. `is_stuck` is the only verdict that a server is stuck.

The orchestrator's router and the watchdog can only suspect a server. The machine that owns it then asks here.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from rl_core.config import Sampling
from rl_core.messages import Weights
from rl_core.network.client import InferenceClient, InferenceError, ServerActivity, ServerLost

TOKEN_SECONDS = 10
ACTIVITY_SECONDS = 2


def is_stuck(address: str) -> bool:
    """vLLM's /health stays green while its engine hangs, so the server is asked for a token, unless it sleeps."""

    async def sample_a_token() -> None:
        async with asyncio.timeout(TOKEN_SECONDS), InferenceClient(address) as client:
            with suppress(InferenceError):  # vLLM has this route only if it may sleep
                if await client.is_sleeping():
                    return
            base_model = (await client.models())[0]["id"]
            await client.sample(Weights(base_model, 0), [1], Sampling(max_tokens=1), 0)

    try:
        asyncio.run(sample_a_token())
    except (ServerLost, TimeoutError):
        return True
    except InferenceError:  # it refuses the request, so it is at work
        return False
    return False


def is_healthy(address: str) -> bool:
    async def ask() -> bool:
        async with InferenceClient(address) as client:
            return await client.is_healthy()

    return asyncio.run(ask())


def activity_of(servers: Mapping[str, str]) -> dict[str, ServerActivity]:
    """Takes the servers' addresses by name, and returns the activity of those that answer."""
    activity = {}

    async def ask(name: str) -> None:
        with suppress(InferenceError, TimeoutError):
            async with asyncio.timeout(ACTIVITY_SECONDS), InferenceClient(servers[name]) as client:
                activity[name] = await client.activity()

    async def ask_all() -> None:
        await asyncio.gather(*map(ask, servers))

    asyncio.run(ask_all())
    return activity
