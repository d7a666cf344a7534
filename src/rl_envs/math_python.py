"""The model solves generated maths problems that are easy with a few lines of Python, which it runs in a sandbox."""

import math
import random
from typing import Annotated, Any, Literal

import verifiers as vf
from pydantic import Field

from rl_envs._common import generate_datasets, tag_parser, validate_arguments
from rl_envs._grading.numbers import final_number
from rl_envs._sandbox import Sandbox

SYSTEM_PROMPT = "Solve the problem. You may run Python. End with a whole number, like this: <answer>42</answer>"


def easy(rng: random.Random) -> tuple[str, int]:
    a, b, c = (rng.randint(100, 9999) for _ in range(3))
    return rng.choice(
        [
            (f"What is {a} times {b}, minus {c}?", a * b - c),
            (f"What is the remainder when {a * b + 7} is divided by {c}?", (a * b + 7) % c),
            (f"What is the least common multiple of {a} and {b}?", math.lcm(a, b)),
        ]
    )


def medium(rng: random.Random) -> tuple[str, int]:
    a = rng.randint(2, 99)
    b = rng.randint(20, 200)
    n = rng.randint(1000, 99999)
    digit_sum = sum(int(digit) for digit in str(a**b))
    multiples = n // a + n // b - n // math.lcm(a, b)
    return rng.choice(
        [
            (f"What is the sum of the digits of {a} to the power {b}?", digit_sum),
            (f"How many whole numbers from 1 to {n} are divisible by {a} or by {b}?", multiples),
            (f"What is the remainder when {a} to the power {n} is divided by {b}?", pow(a, n, b)),
        ]
    )


def hard(rng: random.Random) -> tuple[str, int]:
    small_numbers = sorted(rng.sample(range(2, 30), 4))
    size = rng.randint(100, 300)
    modulus = rng.randint(1000, 9999)
    if rng.random() < 0.5:
        return _coin_problem(coins=small_numbers, total=size)
    first, second, factor, _ = small_numbers
    return _recurrence_problem(first, second, factor, index=size, modulus=modulus)


def _coin_problem(coins: list[int], total: int) -> tuple[str, int]:
    ways = [1] + [0] * total  # to make each amount from the coins so far
    for coin in coins:
        for amount in range(coin, total + 1):
            ways[amount] += ways[amount - coin]
    values = ", ".join(map(str, coins))
    return f"With any number of coins worth {values}, how many collections are worth {total}?", ways[total]


def _recurrence_problem(first: int, second: int, factor: int, index: int, modulus: int) -> tuple[str, int]:
    previous, current = first, second
    for _ in range(index - 2):
        previous, current = current, (factor * current + previous) % modulus
    rule = f"x(1) = {first}, x(2) = {second}, and x(n) = {factor} x(n-1) + x(n-2)"
    return f"Let {rule}. What is the remainder when x({index}) is divided by {modulus}?", current


# Each generator returns a question and its answer.
GENERATORS = {"easy": [easy], "medium": [medium], "hard": [hard], "all": [easy, medium, hard]}


def correct(completion: Any, answer: str, parser: Any) -> float:
    return float(final_number(parser.parse_answer(completion) or "") == int(answer))


@validate_arguments
def load_environment(
    max_turns: Annotated[int, Field(ge=1)] = 4,
    difficulty: Literal["easy", "medium", "hard", "all"] = "medium",
    seconds: Annotated[float, Field(gt=0)] = 10.0,
    megabytes: Annotated[int, Field(ge=64)] = 512,
) -> Any:
    sandbox = Sandbox(seconds, megabytes)

    def make_example(rng: random.Random) -> dict[str, str]:
        generate = rng.choice(GENERATORS[difficulty])
        question, answer = generate(rng)
        return {"question": question, "answer": str(answer)}

    async def python(code: str) -> str:
        """Runs a Python program and returns what it prints. Nothing carries over between calls.

        Args:
            code: The program.
        """
        return await sandbox.run(code)

    parser = tag_parser("answer")
    rubric = vf.Rubric(funcs=[correct], parser=parser)
    return vf.ToolEnv(
        **generate_datasets(make_example),
        system_prompt=SYSTEM_PROMPT,
        tools=[python],
        max_turns=max_turns,
        parser=parser,
        rubric=rubric,
    )
