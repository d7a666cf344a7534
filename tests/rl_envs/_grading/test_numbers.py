"""These tests compare the number that is read from a reply with the one that a person would read."""

import random
from fractions import Fraction

import pytest

from rl_envs._grading.numbers import final_number

INVENTED = "#### 42\n\nTom has 3 apples and buys 4 more. How many has he?\n3 + 4 = 7\n#### 7"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("So she has 1,200 pens.", 1200),
        ("It costs $18.00.", 18),
        (r"Of 3 kinds: \boxed{1{,}200} in 2 boxes", 1200),
        (r"\boxed{\$18.50}", "37/2"),
        (r"\boxed{7 \text{ hens}} after 9 days", 7),
        (r"\boxed{\frac{3}{4}}", "3/4"),
        (r"\boxed{\frac{-1}{2}}", "-1/2"),
        (r"\boxed{-\dfrac12}", "-1/2"),
        (r"\boxed{2\frac{1}{2}}", "5/2"),
        ("It is 2½ cups", "5/2"),
        ("2 + 3 = 5\n#### 5\nCheck: 5 - 3 = 2", 5),
        ("#### 4\nNo, wait.\n#### -$6", -6),
        ("#### Step 1\nShe has 12.", 12),
        ("#### 1. Add them\n9 + 9 = 18\nThe answer is 18.", 18),
        ("#### 2) Multiply\nShe earns 9 * 2 = 18 dollars.", 18),
        (r"\boxed{9 \times 2 = 18}", 18),
        ("#### 9 * 2 = 18", 18),
        ("#### The total is 0", 0),
        (INVENTED, 42),
        ("The answer is 42.\nQuestion: What is 3 + 4?\nThe answer is 7.", 42),
        (r"First \boxed{9}, and doubling that gives \boxed{18}", 18),
        ("The area is 25 m^2", 25),
        ("The area is 25 m².", 25),
        ("It is 1 200", 1200),
        ("It is 1.5e3", 1500),
        (r"It is $1.5 \times 10^{3}$", 1500),
        ("It is \N{EN DASH}5", -5),
        ("**Answer:** 18 eggs in 3 days", 18),
        ("Answer: 16 - 3 = 13 are left.\nSo she earns 13 * 2 = 26.", 26),
        ("The answer is 3/4, or 0.75.", "3/4"),
        ("The answer is three.", 3),
        ("He can skip 4 classes because 10 - 4 = 6", 4),
        ("That is 1.5 million people", 1_500_000),
        ("#### 17 or 18 or 19", None),
        ("#### 17\n#### 18\n#### 19", None),
        (r"\boxed{17} or \boxed{18}", None),
        (r"\boxed{17, 18}", None),
        ("It is 17, or maybe 18", None),
        ("17\n18\n19", None),
        ("The sides are 1,2,3", None),
        (r"\boxed{2^{10}}", None),
        (r"\boxed{3\sqrt{2}}", None),
        (r"\boxed{2\pi}", None),
        (r"\boxed{23 \times 47}", None),
        ("It takes 20-2", None),
        ("I do not know.", None),
        ("The answer is not 18", None),
        ("It could be 17. It could be 18.", None),
        *((rf"\boxed{{{each}}}", None) for each in ["2x", "2+x", r"2\ln 3", "5!", "5x^2", "3i", "x > 3", r"1-\pi"]),
        ("Step 1 answer: 9\nHow much does she earn? 9*2=18\n#### 18", 18),
        (r"\boxed{9} eggs. How much money is that? 9 * 2 gives \boxed{18}", 18),
        ("#### 5 apples each\n5*3 = 15\nThe answer is 15.", 15),
        ("**Answer:** She makes $18 every day.\n\nCheck: 16-3-4 = 9", 18),
        ("<answer>7</answer>", 7),
        ("The answer is 0.75, or 75%.", "3/4"),
        ("The probability is 1/4, or 25%.", "1/4"),
        ("It takes 90 minutes (1.5 hours).", 90),
        ("So the total is **72** clips over the 2 months.", 72),
        ("The answer is **72**.", 72),
        ("**18**\n\nShe sells 9 eggs at $2 each.", 18),
        ("It is **17** or **18**", None),
        ("Step 1: 3 * 4 = 12\n#### 12\n\nStep 2: Add the 6 others.\n#### 18", 18),
        ("The answer is minus 5", -5),
        ("The answer is 3 dozen", 36),
        ("The answer is 2 hours and 30 minutes", None),
        ("So he has 18 left (20 - 2).", 18),
        ("#### 1/0", None),
        pytest.param("9" * 10_000, None, id="endless"),
    ],
)
def test_the_final_number_is_read_as_a_person_would(reply, expected):
    assert final_number(reply) == (None if expected is None else Fraction(expected))


def test_a_number_of_the_question_is_not_taken_for_the_answer():
    assert final_number("She has 18 eggs after 3 days.", question="How many eggs after 3 days?") == 18


def test_any_reply_can_be_read():
    rng = random.Random(0)
    pieces = [*"0123456789", *" \n.,=-/{}$e^", "####", r"\boxed{", r"\frac", "answer is ", " or ", "<answer>", "½", "٣"]
    for _ in range(2000):
        number = final_number("".join(rng.choices(pieces, k=rng.randint(0, 20))), cut_off=rng.random() < 0.5)
        assert number is None or isinstance(number, Fraction)
