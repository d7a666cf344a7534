"""Remembers the turns of a group's rollouts, so that a group which has to run again gets the same replies.

If the model were asked anew, a reply that kills its worker or meets an outage would escape its score.
"""

from collections import defaultdict
from dataclasses import replace

from orchestrator.envs.scores import Exchanges
from orchestrator.worker.protocol import Reply, TurnRequest


class Transcript:
    """Holds each rollout's requests and replies, over all the attempts at its group."""

    def __init__(self) -> None:
        # Each of these is keyed by the rollout's number.
        self.histories: dict[int, Exchanges] = defaultdict(list)  # the turns of its latest attempt
        self._sampled: dict[int, Exchanges] = defaultdict(list)  # all that the model has sampled for it
        self._replayable: dict[int, Exchanges] = {}  # the turns of earlier attempts that the latest has not used yet

    def has_turns(self, rollout: int) -> bool:
        return bool(self._sampled[rollout])

    def begin_attempt(self, rollouts: list[int]) -> None:
        for rollout in rollouts:
            self.histories[rollout] = []
            self._replayable[rollout] = list(self._sampled[rollout])

    def replay(self, request: TurnRequest) -> Reply | None:
        """Returns the reply that the model gave to these very messages in an earlier attempt, if there is one."""
        replayable = self._replayable[request.rollout]
        for index, (earlier_request, earlier_reply) in enumerate(replayable):
            if earlier_request.messages == request.messages and earlier_request.tools == request.tools:
                del replayable[index]
                reply = replace(earlier_reply, call=request.call)
                self.histories[request.rollout].append((request, reply))
                return reply
        return None

    def add(self, request: TurnRequest, reply: Reply) -> None:
        """Records a turn that the model has just sampled."""
        self._sampled[request.rollout].append((request, reply))
        self.histories[request.rollout].append((request, reply))
