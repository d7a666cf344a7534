"""Only what a turn adds crosses the socket, and both ends still see whole turns."""

import copy
import random
from collections import Counter

from orchestrator.worker import protocol
from orchestrator.worker.deltas import MAX_CONVERSATIONS, TurnCodec
from orchestrator.worker.protocol import Reply, TurnRequest
from support.envs.long_chat import checksum
from support.runs import env


async def answer_turn(request, history):
    """Stands for a model whose tokens are bytes. Its prompt goes on from the turn before, as a real one does."""
    prompt_ids = list("".join(message["content"] for message in request.messages).encode())
    text = f"Reply {len(history)} of rollout {request.rollout}. " * 10
    sampled_ids = list(text.encode())
    logprobs = [-token / 256 for token in sampled_ids]
    return Reply(request.call, {"role": "assistant", "content": text}, "stop", prompt_ids, sampled_ids, logprobs)


async def test_the_bytes_of_a_rollout_grow_with_its_turns_and_not_with_their_square(start_worker, monkeypatch):
    traffic = Counter()  # by the direction and the number of turns
    encode, decode = protocol.encode, protocol.decode

    def counted_encode(message):
        traffic["to the worker", turns] += len(encode(message))
        return encode(message)

    def counted_decode(line):
        traffic["from the worker", turns] += len(line)
        return decode(line)

    monkeypatch.setattr(protocol, "encode", counted_encode)
    monkeypatch.setattr(protocol, "decode", counted_decode)
    for turns in (5, 20):
        async with start_worker(env("long_chat", turns=turns)) as client:
            group = await client.run_group("train", 0, 2, answer_turn)
        for outcome, history in zip(group.outcomes, group.histories, strict=True):
            assert [len(request.messages) for request, _ in history] == list(range(1, 2 * turns, 2))
            last_request, last_reply = history[-1]
            assert [*last_request.messages, last_reply.message] == outcome.prompt + outcome.completion
            sent = [[reply.prompt_ids, reply.sampled_ids, reply.logprobs] for _, reply in history]
            assert outcome.metrics["tokens_seen"] == checksum(sent)

    # Four times the turns have a little over four times the tokens. Sent whole, they take 14 times the bytes.
    for direction in ("to the worker", "from the worker"):
        assert 3 < traffic[direction, 20] / traffic[direction, 5] < 5


class Socket:
    """Passes turns between the codecs of the two ends, as JSON."""

    def __init__(self):
        self.worker = TurnCodec(0, 0)
        self.orchestrator = TurnCodec(0, 0)

    def request(self, request):
        line = protocol.encode(self.worker.pack_request(request))
        return self.orchestrator.unpack_request(protocol.decode(line))

    def reply(self, reply):
        line = protocol.encode(self.orchestrator.pack_reply(reply))
        return self.worker.unpack_reply(protocol.decode(line))


def test_turns_arrive_whole_however_an_environment_rewrites_or_interleaves_its_conversations():
    rng = random.Random(0)
    socket = Socket()
    conversations = [[] for _ in range(2 * MAX_CONVERSATIONS)]
    for call in range(2000):
        ids = rng.choice(conversations[: rng.choice([1, 3, len(conversations)])])
        if rng.random() < 0.3:
            del ids[rng.randint(0, len(ids)) :]
        ids += rng.choices([1, 2], k=rng.randint(0, 3))
        messages = [{"role": "user", "content": str(token)} for token in ids]
        tools = [{"type": "function"}] if rng.random() < 0.1 else []
        request = TurnRequest(call, 0, 0, messages, tools, keeps_thinking=call % 2 == 0)
        assert socket.request(request) == request

        prompt_length = rng.randint(0, len(ids))
        reply = Reply(call, {"content": "text"}, "length", ids[:prompt_length], ids[prompt_length:], [-1.0], version=3)
        if rng.random() < 0.1:
            reply = Reply(call, error="no room", too_long=True)
        assert socket.reply(reply) == reply


def test_two_conversations_that_take_turns_each_send_only_what_is_new():
    codec = TurnCodec(0, 0)
    conversations = [[0], [1]]
    for call in range(20):
        ids = conversations[call % 2]
        packed = codec.pack_reply(Reply(call, prompt_ids=ids, sampled_ids=[call]))
        if call >= 2:
            assert packed.ids.added == [call]
        ids.append(call)


def test_an_environment_may_edit_in_place_what_it_has_sent_and_received():
    socket = Socket()
    messages = [{"role": "user", "content": [{"type": "text", "text": "before"}]}]
    socket.request(TurnRequest(0, 0, 0, messages))
    messages[0]["content"][0]["text"] = "after"
    expected = copy.deepcopy(messages)
    assert socket.request(TurnRequest(1, 0, 0, messages)).messages == expected

    socket.reply(Reply(0, prompt_ids=[1, 2], sampled_ids=[3])).prompt_ids.clear()
    assert socket.reply(Reply(1, prompt_ids=[1, 2, 3, 4], sampled_ids=[5])).prompt_ids == [1, 2, 3, 4]
