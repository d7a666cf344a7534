import asyncio
import pickle

import msgspec
import pytest
import zmq.asyncio

from rl_core.messages import Batch
from rl_core.transport import AsyncChannel, decode
from support.batches import random_batch


async def test_batches_arrive_whole_and_a_slow_reader_holds_the_sender_back():
    sender, reader = AsyncChannel("inproc://batches"), zmq.asyncio.Context.instance().socket(zmq.DEALER)
    reader.hwm = 8
    reader.connect("inproc://batches")
    batches = [random_batch(seed) for seed in range(40)]

    async def send():
        for batch in batches:
            await sender.send(batch)

    sending = asyncio.create_task(send())
    await asyncio.sleep(0.1)
    assert not sending.done()
    assert [decode(await reader.recv(), Batch) for _ in batches] == batches
    sender.close()
    reader.close()


def test_a_pickle_is_not_a_message():
    with pytest.raises(msgspec.DecodeError):
        decode(pickle.dumps(random_batch(0)), Batch)
