"""This environment reads the user's own table of prompts and answers, and scores replies with ready-made rewards."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

import verifiers as vf
from pydantic import Field, ValidationError

from rl_envs._common import replies, tag_parser, text_in_tags, validate_arguments
from rl_envs._data.columns import Columns
from rl_envs._data.examples import Preamble, Split, load_splits
from rl_envs._data.few_shot import choose_few_shot
from rl_envs._data.layouts import Reader
from rl_envs._data.tables import Table
from rl_envs._grading.functions import load_for_rubric, read_weights
from rl_envs._grading.rewards import REWARDS, Reward, RowText, Submission
from rl_envs._grading.statements import FINAL_NUMBER_LINE, solution_answer, without_reasoning
from rl_envs._notes import LISTENER
from rl_envs._search import EMBEDDING_MODEL, Mode, SearchEnv

NOTE_CHARACTERS = 300


class Examples(NamedTuple):
    train: Any  # a Hugging Face dataset
    held_out: Any  # the same, or None
    few_shot_rows: int  # how many rows have left the training set, since every prompt shows their answers
    instructions: list[str]  # that the rewards have added to the system prompt
    caveats: list[str]


@dataclass
class Task:
    """A task says how a table's rows are put to the model, and which rewards score its replies."""

    rewards: dict[str, Reward]
    system_prompt: str = ""  # as the user wrote it
    answer_tag: str = ""
    few_shot: int = 0

    def load_examples(self, reader: Reader, eval_reader: Reader | None, eval_fraction: float) -> Examples:
        """Reads and checks every row. Nothing in a prompt's preamble comes from a held-out row."""
        system_prompt = self._with_instructions([])
        train, held_out = load_splits(reader, eval_reader, eval_fraction, system_prompt, self._check_answers)

        instructions = [reward.study(self._row_texts(train)) for reward in self.rewards.values()]
        instructions = [instruction for instruction in instructions if instruction]
        caveats = [caveat for reward in self.rewards.values() for caveat in reward.caveats(self._row_texts(held_out))]
        few_shot = choose_few_shot(self.few_shot, train, held_out, self._write_reply)

        preamble = Preamble(
            self._with_instructions(instructions), few_shot.turns, train.image_urls | held_out.image_urls
        )
        return Examples(
            train=train.dataset(preamble, without_rows=few_shot.shown_rows),
            held_out=held_out.dataset(preamble) if held_out else None,
            few_shot_rows=len(few_shot.shown_rows),
            instructions=instructions,
            caveats=caveats,
        )

    def _check_answers(self, answers: list[str]) -> None:
        for reward in self.rewards.values():
            reward.check(answers)

    def _row_texts(self, split: Split) -> Iterator[RowText]:
        for example in split:
            texts = [self.system_prompt, *(message["content"] for message in example.prompt)]
            yield RowText("\n".join(texts), example.answers)

    def _with_instructions(self, instructions: list[str]) -> str:
        """Returns the user's system prompt, then the instructions, and then any request for the answer's tags."""
        tag = self.answer_tag
        if tag and f"<{tag}>" not in self.system_prompt:
            instructions = [*instructions, f"Put your final answer between <{tag}> and </{tag}>."]
        if not instructions:
            return self.system_prompt
        return "\n".join([self.system_prompt, *instructions]).strip()

    def _write_reply(self, answer: str) -> str:
        """Returns the reply of a few-shot example. A worked solution keeps its steps, and its result gets the tags."""
        for reward in self.rewards.values():
            answer = reward.written(answer)
        tag = self.answer_tag
        if not tag:
            return answer
        result = solution_answer(answer)
        if not result or self.rewards.keys() & {"choice", "json"}:  # these two take an answer as a whole
            return f"<{tag}>{answer}</{tag}>"
        steps = FINAL_NUMBER_LINE.sub("", answer).strip()
        return f"{steps}\n<{tag}>{result}</{tag}>".strip()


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
    few_shot: Annotated[int, Field(ge=0)] = 0,
    image_column: str | None = None,
) -> Any:
    rewards = rewards or {"exact": 1}
    weight_by_function = read_weights({name: weight for name, weight in rewards.items() if ":" in name})
    rewards_by_name = read_rewards({name: settings for name, settings in rewards.items() if ":" not in name})
    weights = [*(reward.weight for reward in rewards_by_name.values()), *weight_by_function.values()]
    if not any(weights):
        raise ValueError("rewards: every weight is 0.")
    if prompt_column and prompt_template:
        raise ValueError("set prompt_column or prompt_template, but not both.")
    answer_tag = answer_tag.strip("<>/ ")
    if "format" in rewards_by_name and not answer_tag:
        raise ValueError('the reward "format" checks for the answer\'s tags. Set answer_tag = "answer".')

    table = Table(path, encoding, subset, split)
    columns = Columns(
        prompt_column,
        answer_column,
        prompt_template,
        json_answers="json" in rewards_by_name,
        image=image_column,
        for_functions=bool(weight_by_function),
        checks_answers=bool(rewards_by_name),
    )
    reader = Reader(table, columns)
    eval_reader = None
    if eval_path or eval_split:
        eval_table = replace(table, name=eval_path or path, split=eval_split or "train")
        eval_reader = Reader(eval_table, columns)
    task = Task(rewards_by_name, system_prompt, answer_tag, few_shot)
    examples = task.load_examples(reader, eval_reader, eval_fraction)
    _tell_user(examples, reader, eval_reader)

    parser = tag_parser(answer_tag) if answer_tag else vf.Parser()
    functions = [_reward_function(name, reward, answer_tag) for name, reward in rewards_by_name.items()]
    functions += load_for_rubric(list(weight_by_function), list(rewards_by_name), examples.train[0])
    rubric = vf.Rubric(funcs=functions, weights=weights, parser=parser)
    settings = {"dataset": examples.train, "eval_dataset": examples.held_out, "parser": parser, "rubric": rubric}
    if corpus_dir:
        # The examples have the user's system prompt already, so SearchEnv must not add its own.
        environment = SearchEnv(corpus_dir, search_mode, embedding_model, max_turns, system_prompt=None, **settings)
    else:
        environment = vf.SingleTurnEnv(**settings)

    if not weight_by_function:  # whose values may be any
        environment.reward_range = (0, sum(weights))
    if examples.held_out and not eval_reader:
        row_count = len(examples.held_out) + len(examples.train) + examples.few_shot_rows
        rows = f"{len(examples.held_out)} of the file's {row_count} rows"
        environment._eval_note = (
            f"its eval set is {rows}. For a model that was trained on none of them, eval_fraction = 0 evaluates all."
        )
    return environment


def read_rewards(rewards: dict[str, Any]) -> dict[str, Reward]:
    """Validates the `rewards` argument, in which each reward's name has a weight or a table of settings."""
    if "choice" in rewards and "json" in rewards:
        raise ValueError('rewards: "choice" asks for a label, and "json" for an object. Keep one of them.')
    return {name: _read_reward(name, settings) for name, settings in rewards.items()}


def _tell_user(examples: Examples, reader: Reader, eval_reader: Reader | None) -> None:
    listener = LISTENER.get()
    reader.report_unused_columns(listener)
    if eval_reader:
        eval_reader.report_unused_columns(listener)
    for instruction in examples.instructions:
        listener.say(f"the system prompt gains: {textwrap.shorten(instruction, NOTE_CHARACTERS, placeholder=' ...')}")
    if examples.few_shot_rows:
        listener.say(f"few_shot takes {examples.few_shot_rows:,} of the training rows, which are not trained on")
    for caveat in examples.caveats:
        listener.warn(caveat)


def _read_reward(name: str, settings: Any) -> Reward:
    if name not in REWARDS:
        raise ValueError(f'rewards: there is no "{name}". Choose from: {", ".join(REWARDS)}, or "file.py:function".')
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
    # A prompt that ends in the start of the reply (a prefill) may hold the opening tag or brace.
    prefill = _text(prompt[-1]["content"]) if prompt[-1]["role"] == "assistant" else ""
    if answer_tag:
        answer_text = text_in_tags(answer_tag, prefill + reply)
        prefill = ""
        cut_off = False  # an answer whose tag was closed is complete
    else:
        answer_text = reply.strip()
        cut_off = is_truncated
    user_messages = [_text(message["content"]) for message in prompt if message["role"] == "user"]
    return Submission(
        question=user_messages[-1] if user_messages else "",
        reply=reply,
        reply_with_thinking=reply_with_thinking,
        answer_text=answer_text,
        prefill=without_reasoning(prefill),
        cut_off=cut_off,
        references=references,
    )


def _text(content: Any) -> str:
    """Returns a message's text without its images. verifiers has made an object of each part."""
    return content if isinstance(content, str) else "".join(getattr(part, "text", "") for part in content)
