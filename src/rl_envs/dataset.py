"""This environment reads the user's own table of prompts and answers, and scores replies with ready-made rewards."""

from dataclasses import replace
from typing import Annotated, Any

import verifiers as vf
from pydantic import Field, ValidationError

from rl_envs._common import replies, tag_parser, text_in_tags, validate_arguments
from rl_envs._data.columns import Columns
from rl_envs._data.examples import AnswerCheck, load_splits
from rl_envs._data.layouts import Reader
from rl_envs._data.tables import Table
from rl_envs._grading.rewards import REWARDS, Reward, Submission
from rl_envs._grading.statements import without_reasoning
from rl_envs._search import EMBEDDING_MODEL, Mode, SearchEnv


@validate_arguments
def load_environment(
    path: str,
    eval_path: str | None = None,
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    system_prompt: str = "",
    answer_tag: str = "",
    rewards: dict[str, Any] | None = None,
    corpus_dir: str | None = None,
    search_mode: Mode = "keyword",
    embedding_model: str = EMBEDDING_MODEL,
    max_turns: Annotated[int, Field(ge=1)] = 6,
    prompt_template: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str = "train",
    eval_split: str | None = None,
) -> Any:
    rewards_by_name = read_rewards(rewards or {"exact": 1})
    total_weight = sum(reward.weight for reward in rewards_by_name.values())
    if total_weight == 0:
        raise ValueError("rewards: every weight is 0.")
    if prompt_column and prompt_template:
        raise ValueError("set prompt_column or prompt_template, but not both.")
    answer_tag = answer_tag.strip("<>/ ")
    if "format" in rewards_by_name and not answer_tag:
        raise ValueError('the reward "format" checks for the answer\'s tags. Set answer_tag = "answer".')
    if answer_tag and f"<{answer_tag}>" not in system_prompt:
        system_prompt = f"{system_prompt}\nPut your final answer between <{answer_tag}> and </{answer_tag}>.".strip()

    table = Table(path, encoding, subset, split)
    columns = Columns(prompt_column, answer_column, prompt_template)
    eval_reader = None
    if eval_path or eval_split:
        eval_table = replace(table, name=eval_path or path, split=eval_split or "train")
        eval_reader = Reader(eval_table, columns)
    check = checker(rewards_by_name)
    train, held_out = load_splits(Reader(table, columns), eval_reader, eval_fraction, system_prompt, check)

    parser = tag_parser(answer_tag) if answer_tag else vf.Parser()
    rubric = vf.Rubric(
        funcs=[_reward_function(name, reward, answer_tag) for name, reward in rewards_by_name.items()],
        weights=[reward.weight for reward in rewards_by_name.values()],
        parser=parser,
    )
    settings = {"dataset": train, "eval_dataset": held_out, "parser": parser, "rubric": rubric}
    if corpus_dir:
        # The examples have the user's system prompt already, so SearchEnv must not add its own.
        environment = SearchEnv(corpus_dir, search_mode, embedding_model, max_turns, system_prompt=None, **settings)
    else:
        environment = vf.SingleTurnEnv(**settings)

    environment.reward_range = (0, total_weight)
    if held_out and not eval_reader:
        rows = f"{len(held_out)} of the file's {len(held_out) + len(train)} rows"
        environment._eval_note = (
            f"its eval set is {rows}. For a model that was trained on none of them, eval_fraction = 0 evaluates all."
        )
    return environment


def read_rewards(rewards: dict[str, Any]) -> dict[str, Reward]:
    """Validates the `rewards` argument, in which each reward's name has a weight or a table of settings."""
    return {name: _read_reward(name, settings) for name, settings in rewards.items()}


def checker(rewards: dict[str, Reward]) -> AnswerCheck:
    """Returns a function that shows a row's answers to every reward, any of which may refuse them."""

    def check(answers: list[str]) -> None:
        for reward in rewards.values():
            reward.check(answers)

    return check


def _read_reward(name: str, settings: Any) -> Reward:
    if name not in REWARDS:
        raise ValueError(f'rewards: there is no "{name}". Choose from: {", ".join(REWARDS)}.')
    reward_class = REWARDS[name]
    if not isinstance(settings, dict):
        settings = {"weight": settings}
    try:
        return reward_class.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        setting = problem["loc"][0]
        known = ", ".join(reward_class.model_fields)
        raise ValueError(f"rewards.{name}.{setting}: {problem['msg']}. Its settings are: {known}.") from None


def _reward_function(name: str, reward: Reward, answer_tag: str) -> Any:
    """Wraps a reward as a function for a verifiers rubric. The function's name becomes the metric's."""

    def function(prompt: Any, completion: Any, answer: str, info: dict[str, Any], state: Any) -> Any:
        references = [reference for reference in (answer, *info["other_answers"]) if reference]
        is_truncated = bool(state.get("is_truncated"))
        return reward.score(_submission(prompt, completion, references, is_truncated, answer_tag))

    function.__name__ = name
    return function


def _submission(prompt: Any, completion: Any, references: list[str], is_truncated: bool, answer_tag: str) -> Submission:
    reply_with_thinking = replies(completion)[-1]
    reply = without_reasoning(reply_with_thinking)
    if answer_tag:
        # A prompt that ends in the start of the reply (a prefill) may hold the opening tag.
        prefill = prompt[-1]["content"] if prompt[-1]["role"] == "assistant" else ""
        answer_text = text_in_tags(answer_tag, prefill + reply)
        cut_off = False  # an answer whose tag was closed is complete
    else:
        answer_text = reply.strip()
        cut_off = is_truncated
    user_messages = [message["content"] for message in prompt if message["role"] == "user"]
    return Submission(
        question=user_messages[-1] if user_messages else "",
        reply=reply,
        reply_with_thinking=reply_with_thinking,
        answer_text=answer_text,
        cut_off=cut_off,
        references=references,
    )
