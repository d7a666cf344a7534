"""Generated maths problems that are easy with a few lines of Python, which the model can run in a sandbox."""

import math
import random
from typing import Annotated, Any, Literal

import verifiers as vf
from pydantic import Field

from rl_envs._common import checked, generated, tag_parser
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
    a, b, n = rng.randint(2, 99), rng.randint(20, 200), rng.randint(1000, 99999)
    either = n // a + n // b - n // math.lcm(a, b)
    return rng.choice(
        [
            (f"What is the sum of the digits of {a} to the power {b}?", sum(map(int, str(a**b)))),
            (f"How many whole numbers from 1 to {n} are divisible by {a} or by {b}?", either),
            (f"What is the remainder when {a} to the power {n} is divided by {b}?", pow(a, n, b)),
        ]
    )


def hard(rng: random.Random) -> tuple[str, int]:
    coins, total, modulus = sorted(rng.sample(range(2, 30), 4)), rng.randint(100, 300), rng.randint(1000, 9999)
    if rng.random() < 0.5:
        ways = [1] + [0] * total
        for coin in coins:
            for amount in range(coin, total + 1):
                ways[amount] += ways[amount - coin]
        return (
            f"With any number of coins worth {', '.join(map(str, coins))}, how many collections are worth {total}?",
            ways[total],
        )
    first, second, factor, _ = coins
    before, last = first, second
    for _ in range(total - 2):
        before, last = last, (factor * last + before) % modulus
    rule = f"x(1) = {first}, x(2) = {second}, and x(n) = {factor} x(n-1) + x(n-2)"
    return f"Let {rule}. What is the remainder when x({total}) is divided by {modulus}?", last


def correct(completion: Any, answer: str, parser: Any) -> float:
    return float(final_number(parser.parse_answer(completion) or "") == int(answer))


@checked
def load_environment(
    max_turns: Annotated[int, Field(ge=1)] = 4,
    difficulty: Literal["easy", "medium", "hard", "all"] = "medium",
    seconds: Annotated[float, Field(gt=0)] = 10.0,
    megabytes: Annotated[int, Field(ge=64)] = 512,
) -> Any:
    sandbox = Sandbox(seconds, megabytes)
    makers = [maker for maker in (easy, medium, hard) if difficulty in (maker.__name__, "all")]

    def example(rng: random.Random) -> dict[str, str]:
        question, answer = rng.choice(makers)(rng)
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
        **generated(example),
        system_prompt=SYSTEM_PROMPT,
        tools=[python],
        max_turns=max_turns,
        parser=parser,
        rubric=rubric,
    )
