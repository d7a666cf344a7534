"""These tests compare the bundled rewards with what a person would mark right."""

import json
import unicodedata

import pytest

from orchestrator.worker.protocol import Reply
from rl_envs.dataset import load_environment
from support.scripted import rewards

INVENTED = "#### 42\n\nTom has 3 apples and buys 4 more. How many has he?\n3 + 4 = 7\n#### 7"


@pytest.fixture
def score(tmp_path):
    async def score(reward, reply, answer, others=(), cut_off=False):
        rows = [{"question": f"Question {at}", "answer": each} for at, each in enumerate([answer, *others])]
        (tmp_path / "a.json").write_text(json.dumps(rows))
        environment = load_environment(str(tmp_path / "a.json"), rewards={reward: 1}, eval_fraction=0.0)
        turn = Reply(0, {"role": "assistant", "content": reply}, "length" if cut_off else "stop", [1], [2], [-1.0])
        return (await rewards(environment, [turn]))[0]

    return score


@pytest.mark.parametrize(
    ("reward", "reply", "answer", "expected"),
    [
        ("exact", "O'Hare", "O\u2019Hare", 1),
        ("exact", unicodedata.normalize("NFD", "Zürich"), "Zürich", 1),
        ("exact", "12", "12.0", 1),
        ("exact", "東京。", "東京", 1),
        ("exact", "**Paris**", "Paris", 1),
        ("exact", '"`Paris`".', "Paris", 1),
        ("exact", "<think>Rome?</think>Paris", "Paris", 1),
        ("exact", "Paris, France", ["Paris", "Paris, France"], 1),
        ("exact", "4", "2 + 2 = 4\n#### 4", 1),
        ("exact", "1 + 3 = 4\n#### 4", "2 + 2 = 4\n#### 4", 1),
        ("exact", "7", "007", 0),
        ("exact", "1.1", "1.10", 0),
        ("exact", "init", "__init__", 0),
        ("exact", "5", "5!", 0),
        ("exact", "दाल", "दिल", 0),
        ("contains", "首都は東京です", "東京", 1),
        ("contains", "수도는 서울입니다", "서울", 1),
        ("contains", "Да, конечно", "да", 1),
        ("contains", "Mumbai or Bombay", ["Mumbai", "Bombay"], 1),
        ("contains", "когда", "да", 0),
        ("contains", "mañana", "Ana", 0),
        ("contains", "Paris or London", "Paris", 0),
        ("contains", "It is either London or Paris.", "Paris", 0),
        ("contains", "It is not Paris", "Paris", 0),
        ("contains", "London, Paris, Rome", "Paris", 0),
        ("contains", "Paris, London, Rome, Oslo", "Paris", 0),
        ("contains", "Honolulu, Hawaii, USA", "Honolulu", 1),
        ("contains", "Shakespeare wrote Hamlet, Macbeth, and Othello.", "Shakespeare", 1),
        ("contains", "The gas is carbon dioxide, or CO2.", "carbon dioxide", 1),
        ("contains", "Paris, or London, or Rome", "Paris", 0),
        ("contains", "The capital of France, Paris, lies on the Seine", "Paris", 1),
        ("math", r"\boxed{2 \cos x}", "2", 0),
        ("math", r"\boxed{18 \text{ eggs}}", "18", 1),
        *(
            ("contains", each, "Paris", 0)
            for each in ["It cannot be Paris.", "Neither Paris nor Lyon", "Paris? No, Lyon."]
        ),
        ("contains", "1. Lyon\n2. Paris\n3. Nice", "Paris", 0),
        ("contains", "No, Paris.", "Paris", 1),
        ("contains", "non-toxic", "toxic", 0),
        ("contains", "It is 1/2", "2", 0),
        ("contains", "It is 12.0 m", "12", 1),
        ("exact", "n", "n!", 0),
        ("exact", "Paris!", "Paris", 1),
        ("exact", "Python 3", "Python 3.0", 0),
        ("exact", "1,200", "1200", 1),
        ("exact", r"\boxed{Paris}", "Paris", 1),
        *(("math", rf"\boxed{{{each}}}", "2", 0) for each in ["x+2", "2t", r"\log 2", "x<2"]),
        ("math", r"The answer is not $\sqrt2$", r"\sqrt{2}", 0),
        ("contains", "It is a cat", "A", 0),
        ("contains", "It is in C++", "C", 0),
        ("numeric", "So 1200 in all", "Add them.\n#### 1,200", 1),
        ("numeric", "0.00001", 1e-5, 1),
        ("math", r"So it is \boxed{3\sqrt{2}}.", r"\sqrt{18}", 1),
        ("math", r"The answer is $\frac{1}{2}$.", "0.5", 1),
        ("math", r"\boxed{(1, 2]}", r"Thus $\boxed{(1,2]}$.", 1),
        ("math", r"We get $x^2 + 2x + 1$", "(x+1)^2", 1),
        ("math", r"\boxed{2^{10}}", "1024", 1),
        ("math", r"\boxed{2^{10}}", "2", 0),
        ("math", r"\boxed{3\sqrt{2}}", "3", 0),
        ("math", r"\boxed{\pi} or \boxed{2\pi}", r"2\pi", 0),
        ("math", "#### 17 or 18 or 19", "17", 0),
        ("math", INVENTED, "7", 0),
    ],
)
async def test_a_reply_is_marked_as_a_person_would(reward, reply, answer, expected, score):
    assert await score(reward, reply, answer) == expected


@pytest.mark.parametrize(
    ("reward", "reply", "answer", "expected"),
    [
        ("numeric", "It might be 18, but that is wrong, so let me", "18", 0),
        ("math", "It might be $18$, but that is wrong, so let me", "18", 0),
        ("contains", "It might be Paris, but that is wrong, so let me", "Paris", 0),
        ("numeric", "The answer is 18. To check, take 9", "18", 1),
        ("numeric", "18", "18", 1),
        ("contains", "The capital is Paris. It lies on the", "Paris", 1),
    ],
)
async def test_a_cut_off_reply_earns_only_what_it_has_stated(reward, reply, answer, expected, score):
    assert await score(reward, reply, answer, cut_off=True) == expected


@pytest.mark.parametrize("repeats", [1, 10])
@pytest.mark.parametrize(
    "reply",
    [
        "billing or shipping or refund",
        "refund, billing, shipping",
        "billing shipping refund",
        "- billing\n- refund\n- shipping",
    ],
)
async def test_a_list_of_the_files_answers_earns_nothing(reply, repeats, score):
    others = ["billing", "shipping", "refund"] * repeats
    assert await score("contains", reply, "refund", others) == 0
    assert await score("contains", "This is about a refund.", "refund", others) == 1


async def test_another_rows_answer_may_be_mentioned_unless_the_answers_are_labels(score):
    assert await score("contains", "Paris is in France", "Paris", ["France", "Rome"]) == 1
    assert await score("contains", "Paris is in France", "Paris", ["France", "Paris", "Rome"] * 10) == 1
    assert await score("contains", "Yes. There is no doubt.", "yes", ["yes", "no"] * 10) == 1
    assert await score("contains", "maybe yes maybe no", "yes", ["yes", "no"] * 10) == 0
    assert await score("contains", "It is positive. It is negative.", "positive", ["positive", "negative"] * 10) == 0
