import asyncio
import pickle

import msgspec
import pytest
import zmq.asyncio

from rl_core.messages import Finish, TrainBatch
from rl_core.network.auth import curve_keys
from rl_core.network.transport import AsyncChannel, Channel, decode, encode
from support.batches import random_batch


async def test_batches_arrive_whole_and_a_slow_reader_holds_the_sender_back():
    sender, reader = AsyncChannel("inproc://batches"), zmq.asyncio.Context.instance().socket(zmq.DEALER)
    reader.hwm = 8
    reader.connect("inproc://batches")
    batches = [TrainBatch.of(random_batch(seed)) for seed in range(40)]

    async def send():
        for batch in batches:
            await sender.send(batch)

    sending = asyncio.create_task(send())
    await asyncio.sleep(0.1)
    assert not sending.done()
    assert [decode(await reader.recv(), TrainBatch) for _ in batches] == batches
    sender.close()
    reader.close()


def test_a_pickle_is_not_a_message():
    with pytest.raises(msgspec.DecodeError):
        decode(pickle.dumps(random_batch(0)), TrainBatch)


@pytest.mark.parametrize("peer", ["ours", "plain", "another key", "another attempt", "knows the server's public key"])
async def test_over_tcp_only_a_peer_with_the_key_is_heard(peer, monkeypatch):
    monkeypatch.setenv("TERCET_KEY", "the run's own key")
    listener = AsyncChannel("tcp://127.0.0.1:*", "first")
    address = listener._socket.last_endpoint.decode()
    if peer == "another key":
        monkeypatch.setenv("TERCET_KEY", "a stranger's guess")
    with zmq.Context() as context, context.socket(zmq.DEALER) as raw:
        raw.linger = 0
        if "public" in peer:
            raw.curve_serverkey = curve_keys("orchestrator/first").public
            raw.curve_publickey, raw.curve_secretkey = zmq.curve_keypair()
        if peer == "plain" or "public" in peer:
            raw.connect(address)
        sender = raw if raw.last_endpoint else Channel(address, "second" if "attempt" in peer else "first")._socket
        sender.send(encode(Finish()))
        assert bool(await listener._socket.poll(10_000 if peer == "ours" else 300)) == (peer == "ours")
        sender.close(linger=0)
    listener.close()
