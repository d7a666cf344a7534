"""This module says what to do about each cause that a verdict can name."""

import json
import re
from collections.abc import Sequence

from orchestrator.metrics.env_facts import EnvFacts
from rl_core.messages import Group

ADVICE = {
    "reward_failing": "A reward function often fails, and then takes its worst value. If it fails on good replies too, "
    "mend it.",
    "rollouts_failing": "Rollouts often fail, and then take the lowest reward. Mend what the error names.",
    "outage": "A service kept failing, so rollouts are missing. Check that it is up, and within its rate limit.",
    "cut_off": "Most weak rollouts were cut off. Raise sampling.max_tokens and max_seq_len, ask for shorter answers, "
    "or set sampling.enable_thinking = false.",
    "rambling": "The model rambles, so a higher sampling.max_tokens is unlikely to help. Show a short answer in the "
    "prompt, or end replies with sampling.stop.",
    "never_parsed": "In most weak rollouts the parser found no answer. Show the format in the prompt with an example, "
    "add a small reward for the format, or loosen the parser.",
    "format_only": "Only the reward for the reply's form varies, so RL may teach the form and nothing else. "
    "Try a larger model, easier examples or partial credit.",
    "wrong": "The answers are complete, but wrong. Try a larger model, easier examples or partial credit; if the one "
    "below is right, mend the reward function.",
    "solved": "The model already solves this. Try harder examples, a stricter reward or a smaller model.",
    "few_examples": "So few groups vary that it may be luck. Evaluate more examples.",
    "constant": "Every rollout gets the same reward. Check that the reward depends on the completion.",
    "alike": "The rollouts of each example all score alike. Raise sampling.temperature or extra_rollouts, "
    "or give partial credit.",
}

# The user of the `dataset` environment writes no Python, and changes its args instead.
DATASET_ADVICE = {
    "reward_failing": "A reward often fails, and then takes its worst value. Check its settings in the env's rewards.",
    "rambling": "The model rambles, so a higher sampling.max_tokens is unlikely to help. Ask for the answer alone, "
    "or end replies with sampling.stop.",
    "never_parsed": "Most weak rollouts have no answer, or none within the answer_tag.",
    "format_only": "Only the reward for the reply's form varies, so RL may teach the form and nothing else.",
    "wrong": "The answers are complete, but wrong. If the one below is right, check the env's answer_column and "
    "rewards; if not, a larger model may do better.",
}
HELPED_BY_DATASET_ARGS = ("rambling", "never_parsed", "format_only", "wrong")

MAX_LABEL_CHARACTERS = 40
MAX_DISTINCT_LABELS = 0.75  # as a share of the examples. Answers that repeat less often are no labels
NUMBER = re.compile(r"[-+$]?[\d.,/ ]+%?")


def advise(cause: str, groups: Sequence[Group], facts: EnvFacts) -> str:
    """Returns what to do about a cause, in terms of the settings that this environment's user has."""
    if facts.dataset_args is None:
        return ADVICE[cause]
    sentences = [DATASET_ADVICE.get(cause, ADVICE[cause])]
    if cause in HELPED_BY_DATASET_ARGS:
        if not facts.dataset_args.get("few_shot"):
            sentences.append("few_shot = 4 in the env's args shows the model four solved rows.")
        sentences += _better_rewards([group.answer for group in groups], set(facts.scale.weights))
    return " ".join(sentences)


def _better_rewards(answers: list[str], rewards: set[str]) -> list[str]:
    """Returns a sentence on the reward that suits these answers, unless the environment has it already."""
    if all(map(_is_json_object, answers)):
        name, reason = "json", "The answers are JSON, and {} gives credit for each field."
    elif all(NUMBER.fullmatch(answer) for answer in answers):
        if "exact" not in rewards:
            return []
        name, reason = "numeric", "The answers are numbers, and {} finds the number in a reply."
    elif _are_labels(answers):
        name, reason = "choice", "The answers look like labels, and {} finds the label that a reply names."
    else:
        return []
    return [] if name in rewards else [reason.format(f"rewards = {{ {name} = 1 }}")]


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _are_labels(answers: list[str]) -> bool:
    are_short = all(0 < len(answer) <= MAX_LABEL_CHARACTERS for answer in answers)
    return are_short and 1 < len(set(answers)) <= MAX_DISTINCT_LABELS * len(answers)
