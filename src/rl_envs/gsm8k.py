"""GSM8K: grade-school word problems (Cobbe et al. 2021, MIT licence). The reward is 1 for the right final number."""

import json
import re
from fractions import Fraction
from pathlib import Path
from typing import Any

import verifiers as vf
from datasets import Dataset, load_dataset

SYSTEM_PROMPT = "Solve the problem step by step. Finish with a line of the form: #### <number>"

# A minus sign counts only where it cannot be a subtraction or a range, as in "20-2".
NUMBER = re.compile(r"(?:(?<![\w)])(-)\$?)?(\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(\.\d+)?(?:/(\d+))?")
MARKER = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|#### *\n?(?!#| *Step)(.*)")
MAX_DIGITS = 100


def final_number(text: str) -> Fraction | None:
    """The first number in the last \\boxed{} or after the last ####; without either, the last number in the text."""
    text = re.sub(r"\\[,!]|\\(?=\$)", "", text.replace("{,}", ",").replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    marked = [found[0] for parts in MARKER.findall(text) if (found := NUMBER.findall("".join(parts)))]
    if not (numbers := marked or NUMBER.findall(text)):
        return None
    sign, whole, decimals, divisor = numbers[-1]
    if len(whole + decimals + divisor) > MAX_DIGITS or (divisor and not int(divisor)):
        return None
    return Fraction(f"{sign}0{whole.replace(',', '')}{decimals}") / int(divisor or 1)


def correct(completion: Any, answer: str, parser: Any) -> float:
    return float(final_number(parser.parse_answer(completion) or "") == Fraction(answer))


def load_environment(
    data_dir: str | None = None,
    num_train_examples: int = -1,
    num_eval_examples: int = -1,
    system_prompt: str = SYSTEM_PROMPT,
    max_turns: int = 1,
) -> Any:
    """`data_dir` holds train.jsonl and test.jsonl. Without it the problems come from the Hub's openai/gsm8k."""
    if max_turns != 1:
        raise ValueError(f"max_turns = {max_turns!r}, but a GSM8K problem takes one turn. Set it to 1, or remove it.")
    for name, limit in (("num_train_examples", num_train_examples), ("num_eval_examples", num_eval_examples)):
        if not isinstance(limit, int) or limit < -1:
            raise ValueError(f"{name} = {limit!r}: it must be a whole number, or -1 for all.")

    def split(name: str, limit: int) -> Any:
        rows = _from_hub(name) if data_dir is None else _from_file(Path(str(data_dir)).expanduser() / f"{name}.jsonl")
        return Dataset.from_list(rows if limit == -1 else rows[:limit]) if rows and limit else None

    return vf.SingleTurnEnv(
        dataset=split("train", num_train_examples),
        eval_dataset=lambda: split("test", num_eval_examples),
        system_prompt=system_prompt,
        rubric=vf.Rubric(funcs=[correct]),
    )


def _from_hub(split: str) -> list[dict[str, str]]:
    try:
        rows = load_dataset("openai/gsm8k", "main", split=split)
    except Exception as error:
        raise OSError(
            f"cannot load openai/gsm8k from the Hugging Face Hub: {error}\n"
            "To work offline, pass --env.0.args.data_dir FOLDER, with train.jsonl and test.jsonl in it."
        ) from error
    return [_example(row, f"openai/gsm8k, row {number}") for number, row in enumerate(rows)]


def _from_file(path: Path) -> list[dict[str, str]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise OSError(f"{path}: {error.strerror}. data_dir must hold train.jsonl and test.jsonl.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    examples = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                examples.append(_example(json.loads(line), f"{path}, line {number}"))
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {number}: {error.msg}. Each line must be one JSON object.") from None
    if not examples:
        raise ValueError(f"{path} is empty.")
    return examples


def _example(row: Any, where: str) -> dict[str, str]:
    if not (isinstance(row, dict) and isinstance(row.get("question"), str) and "answer" in row):
        raise ValueError(f'{where}: expected an object with "question" and "answer".')
    if (answer := final_number(str(row["answer"]))) is None:
        raise ValueError(f'{where}: the answer holds no number. End it with "#### <number>".')
    return {"question": row["question"], "answer": str(answer)}
