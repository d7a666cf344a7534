"""The turns that a group's rollouts have taken. A group that is played again gets the same replies.

If the model were asked anew, a reply that kills its worker or meets an outage would escape its score.
"""

from collections import defaultdict
from dataclasses import replace

from orchestrator.envs.scores import Exchanges
from orchestrator.worker.protocol import Reply, TurnRequest


class Transcript:
    def __init__(self) -> None:
        self._sampled: dict[int, Exchanges] = defaultdict(list)  # by rollout, over all plays
        self.histories: dict[int, Exchanges] = defaultdict(list)  # by rollout, in its latest play
        self._earlier_plays: dict[int, Exchanges] = {}

    def has_turns(self, rollout: int) -> bool:
        return bool(self._sampled[rollout])

    def begin(self, rollouts: list[int]) -> None:
        for rollout in rollouts:
            self.histories[rollout] = []
            self._earlier_plays[rollout] = list(self._sampled[rollout])

    def recall(self, ask: TurnRequest) -> Reply | None:
        """Returns the reply that the rollout gave to these very messages in an earlier play."""
        earlier = self._earlier_plays[ask.rollout]
        for at, (asked, answer) in enumerate(earlier):
            if (asked.messages, asked.tools) == (ask.messages, ask.tools):
                del earlier[at]
                self.histories[ask.rollout].append((ask, answer := replace(answer, call=ask.call)))
                return answer
        return None

    def add(self, ask: TurnRequest, answer: Reply) -> None:
        self._sampled[ask.rollout].append((ask, answer))
        self.histories[ask.rollout].append((ask, answer))
