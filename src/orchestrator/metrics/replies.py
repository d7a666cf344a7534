"""These functions read what the model wrote: which answer it gave, and whether a reply that was cut off rambled."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from rl_core.messages import ChatMessage, Group, Rollout
from rl_envs._grading.texts import normalize, stated_text

QUOTED_CHARACTERS = 200
ANSWER_CHARACTERS = 300  # an answer is looked for in this much of the end of a text

# A text repeats itself if, within its end, most stretches of this many characters have come before.
STRETCH_CHARACTERS = 20
REPETITION_CHARACTERS = 2000

# Under a tight limit, the longest finished replies come close to it. A reply that is this much longer rambles.
LONGER_THAN_FINISHED = 2
LONGER_THAN_ANSWER = 3
MIN_FINISHED = 3  # replies, for their lengths to mean something
MIN_FINISHED_SHARE = 0.25  # unless they are right. Rarer ones may be the guesses of a model that mostly reasons
ASKS_FOR_REASONING = re.compile(r"step.by.step|\b(think|reason|explain|show your work)", re.IGNORECASE)


class Rambling(NamedTuple):
    evidence: str  # completes the sentence "Most replies that were cut off ..."
    group: Group
    rollout: Rollout  # that shows it


def answer_of(rollout: Rollout) -> str:
    """Returns the answer that the last reply states as such, or else all that the model wrote."""
    texts = [_visible_text(message) for message in _replies(rollout)]
    stated = stated_text(texts[-1][-ANSWER_CHARACTERS:]) if texts else None
    return stated or _tidied("\n".join(texts))


def right_answer_of(group: Group) -> str:
    """Returns the example's answer, without any worked solution. It is empty if the environment gives none."""
    return stated_text(group.answer[-ANSWER_CHARACTERS:]) or _tidied(group.answer)


def find_rambling(groups: Sequence[Group], wants_bare_answer: bool) -> Rambling | None:
    """Returns why more tokens would not help most of the truncated rollouts, or None if they might."""
    truncated = [(group, rollout) for group in groups for rollout in group.rollouts if rollout.truncated]
    finished_length = _length_of_finished_replies(groups)
    wants_bare_answer = wants_bare_answer and not _has_long_right_reply(groups)
    found = []
    for group, rollout in truncated:
        evidence = _evidence_of_rambling(rollout, group.answer, finished_length, wants_bare_answer)
        if evidence:
            found.append(Rambling(evidence, group, rollout))
    if 2 * len(found) <= len(truncated):
        return None
    evidences = [rambling.evidence for rambling in found]
    return found[evidences.index(max(dict.fromkeys(evidences), key=evidences.count))]


def quote_rollout(group: Group, rollout: Rollout) -> str:
    """Returns the ends of the prompt and of the reply, with the example's answer and the reward."""
    expected = f"expected {quote_end(group.answer)}, " if group.answer else ""
    prompt = _visible_text(rollout.prompt[-1]) if rollout.prompt else ""
    reply = _visible_text(rollout.completion[-1]) if rollout.completion else ""
    return f"{quote_end(prompt)} -> {quote_end(reply)} ({expected}reward {rollout.reward:g})"


def quote_end(text: str, characters: int = QUOTED_CHARACTERS) -> str:
    """Returns the end of a text in quotes, with its control characters escaped."""
    return repr(text if len(text) <= characters else "..." + text[-characters:])


def _evidence_of_rambling(rollout: Rollout, answer: str, finished_length: int | None, wants_bare_answer: bool) -> str:
    text = _longest_reply(rollout)
    if _repeats_itself(text):
        return "repeat themselves"
    if finished_length is not None and len(text) >= LONGER_THAN_FINISHED * max(finished_length, len(answer), 1):
        return "are far longer than those that the model finishes"
    # A short answer alone proves nothing, since a right reply may have to reason its way there.
    if wants_bare_answer and answer and not _reasons(rollout, text) and len(text) >= LONGER_THAN_ANSWER * len(answer):
        return "are far longer than the right answer"
    return ""


def _reasons(rollout: Rollout, text: str) -> bool:
    """Tells whether the model thinks before it answers, or has been asked to."""
    is_thinking = "<think>" in text or any(message.get("reasoning_content") for message in _replies(rollout))
    return is_thinking or any(ASKS_FOR_REASONING.search(_visible_text(message)) for message in rollout.prompt)


def _has_long_right_reply(groups: Sequence[Group]) -> bool:
    """Tells whether the model reaches a right answer by way of more words, which then need their room."""
    for group in groups:
        _, full_reward = group.reward_range
        for rollout in group.rollouts:
            is_right = rollout.reward >= full_reward and not rollout.truncated
            if is_right and len(_longest_reply(rollout)) >= LONGER_THAN_ANSWER * len(group.answer):
                return True
    return False


def _repeats_itself(text: str) -> bool:
    end = text[-REPETITION_CHARACTERS:]
    stretches = [end[start : start + STRETCH_CHARACTERS] for start in range(len(end) - STRETCH_CHARACTERS + 1)]
    return len(stretches) >= STRETCH_CHARACTERS and len(set(stretches)) < len(stretches) / 2


def _length_of_finished_replies(groups: Sequence[Group]) -> int | None:
    """Returns the length that nine in ten finished replies stay within, or None if too few have finished.

    Those with the full reward set a floor, since a right reply may need more room than the many wrong ones.
    """
    lengths = []
    right_lengths = []
    for group in groups:
        _, full_reward = group.reward_range
        for rollout in group.rollouts:
            if rollout.truncated or rollout.error:
                continue
            lengths.append(len(_longest_reply(rollout)))
            if rollout.reward >= full_reward:
                right_lengths.append(lengths[-1])
    rollouts = sum(len(group.rollouts) for group in groups)
    if len(right_lengths) < MIN_FINISHED and len(lengths) < max(MIN_FINISHED, MIN_FINISHED_SHARE * rollouts):
        return None
    return max(_ninth_decile(lengths), _ninth_decile(right_lengths))


def _ninth_decile(lengths: list[int]) -> int:
    return sorted(lengths)[len(lengths) * 9 // 10] if lengths else 0


def _longest_reply(rollout: Rollout) -> str:
    """Returns the longest turn with its reasoning, since max_tokens limits each turn."""
    texts = []
    for message in _replies(rollout):
        parts = (message.get(key) for key in ("reasoning_content", "content", "tool_calls"))
        texts.append("".join(str(part) for part in parts if part))
    return max(texts, key=len, default="")


def _replies(rollout: Rollout) -> list[ChatMessage]:
    return [message for message in rollout.completion if message.get("role") == "assistant"]


def _visible_text(message: ChatMessage) -> str:
    if isinstance(message.get("content"), list):
        return " ".join(str(part.get("text") or "[image]") for part in message["content"])
    return str(message.get("content") or message.get("reasoning_content") or message.get("tool_calls") or "")


def _tidied(text: str) -> str:
    """Evens out a short text's spacing and final full stop. For a long one, that is not worth the time."""
    return normalize(text, keep_case=True) if len(text) <= ANSWER_CHARACTERS else text
