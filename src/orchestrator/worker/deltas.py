"""Sends each turn of a rollout as its difference from an earlier turn.

A turn's messages and prompt ids nearly always begin with all those of the turn before. Sent whole, a rollout's bytes
would grow with the square of its turns. So both ends of the socket remember the rollout's latest conversations, and
only what a turn adds to one of them travels. All other code sees whole TurnRequests and Replies.

The two ends stay in step only if every message that is packed is sent, and is unpacked in the order of arrival.
"""

from dataclasses import replace
from typing import Any

from orchestrator.worker import protocol
from orchestrator.worker.protocol import Delta, PackedReply, PackedRequest, Reply, TurnRequest
from rl_core.prefixes import common_prefix_length

MAX_CONVERSATIONS = 8  # that are remembered. A rollout has several if it has sub-agents, or rewrites its history


class TurnCodec:
    """Packs and unpacks the turns of one rollout. The worker and the orchestrator have one each."""

    def __init__(self, group: int, rollout: int) -> None:
        self.group = group
        self.rollout = rollout
        self.has_turns = False
        self._chats = _Conversations()  # each is the list of tools, followed by the messages
        self._token_ids = _Conversations()  # each is a prompt's ids, followed by the sampled ids

    def pack_request(self, request: TurnRequest) -> PackedRequest:
        self.has_turns = True
        chat = [request.tools, *request.messages]
        # We remember each message as JSON, because the environment may later edit the message in place.
        base, shared = self._chats.match([protocol.encode(item) for item in chat])
        delta = Delta(base, shared, chat[shared:])
        return PackedRequest(request.call, self.group, self.rollout, delta, request.keeps_thinking)

    def unpack_request(self, packed: PackedRequest) -> TurnRequest:
        tools, *messages = self._chats.restore(packed.chat)
        return TurnRequest(packed.call, self.group, self.rollout, messages, tools, packed.keeps_thinking)

    def pack_reply(self, reply: Reply) -> PackedReply:
        ids = reply.prompt_ids + reply.sampled_ids
        base, shared = self._token_ids.match(ids)
        delta = Delta(base, shared, ids[shared:])
        without_ids = replace(reply, prompt_ids=[], sampled_ids=[])
        return PackedReply(self.group, self.rollout, without_ids, delta, len(reply.prompt_ids))

    def unpack_reply(self, packed: PackedReply) -> Reply:
        ids = self._token_ids.restore(packed.ids)
        return replace(packed.reply, prompt_ids=ids[: packed.prompt_length], sampled_ids=ids[packed.prompt_length :])


class _Conversations:
    """Remembers the latest lists that have crossed the socket. The sender calls `match`, and the receiver `restore`."""

    def __init__(self) -> None:
        self._lists: list[list[Any]] = []  # the newest first

    def match(self, items: list[Any]) -> tuple[int, int]:
        """Returns the index of the list on which to base `items`, and how many items both begin with."""
        base, shared = self._find_base(items)
        self._remember(items, base, shared)
        return base, shared

    def restore(self, delta: Delta) -> list[Any]:
        """Returns the whole list, which the caller must not change."""
        start = self._lists[delta.base][: delta.shared] if delta.shared else []
        items = start + delta.added
        self._remember(items, delta.base, delta.shared)
        return items

    def _find_base(self, items: list[Any]) -> tuple[int, int]:
        for index, earlier in enumerate(self._lists):
            if items[: len(earlier)] == earlier:
                return index, len(earlier)
        # The items continue no conversation, but they may begin as the newest does.
        newest = self._lists[0] if self._lists else []
        return 0, common_prefix_length(items, newest)

    def _remember(self, items: list[Any], base: int, shared: int) -> None:
        if not items:  # as in a reply that holds an error
            return
        continues_base = shared > 0 and shared == len(self._lists[base])
        if continues_base:
            del self._lists[base]
        self._lists.insert(0, items)
        del self._lists[MAX_CONVERSATIONS:]
