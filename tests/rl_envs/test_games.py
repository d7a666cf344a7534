"""A player who sees only the messages earns full reward by playing perfectly, and a wrong one does not."""

import pytest

from rl_envs import alphabet_sort, one_word, reverse_text, wordle
from rl_envs._words import NAMES, WORDS
from support.scripted import play, rewards


@pytest.mark.parametrize("module", [alphabet_sort, one_word, reverse_text, wordle])
def test_no_eval_example_is_trained_on(module):
    environment = module.load_environment()
    train, held_out = (
        {(str(row["prompt"]), row.get("answer")) for row in rows}
        for rows in (environment.dataset, environment.eval_dataset)
    )
    assert len(held_out) >= 50
    assert not train & held_out


def test_the_word_lists_are_well_formed():
    assert {len(word) for word in WORDS} == {5}
    assert len(set(WORDS + NAMES)) == len(WORDS + NAMES)


async def test_reverse_text():
    def reply(step):
        return [lambda messages: f"<answer>{messages[-1]['content'][::step]}</answer>"]

    perfect, copied, silent = await rewards(reverse_text.load_environment(), reply(-1), reply(1), ["no tags"])
    assert perfect == 1 and copied < 0.5 and silent == 0


@pytest.mark.parametrize(
    ("guess", "secret", "marks"),
    [
        ("speed", "abide", "XXYXY"),
        ("geese", "these", "XXGGG"),
        ("level", "lemon", "GGXXX"),
        ("allee", "eagle", "YYXYG"),
    ],
)
def test_wordle_marks_a_repeated_letter_only_as_often_as_it_occurs(guess, secret, marks):
    assert wordle.marks(guess, secret) == marks


@pytest.mark.parametrize("row", range(3))
async def test_wordle(row):
    def deduce(messages):
        feedback = [each["content"].replace(" ", "").split("\n")[:2] for each in messages[1:] if each["role"] == "user"]
        possible = (word for word in WORDS if all(wordle.marks(guess, word) == marks for guess, marks in feedback))
        return f"<guess>{next(possible)}</guess>"

    won, wrong, silent = await play(
        wordle.load_environment(), [deduce] * 6, ["<guess>aeiot</guess>"] * 6, ["hm"] * 6, row=row
    )
    assert (won.reward, silent.reward) == (1, 0)
    assert 0 < wrong.reward < 0.5
    assert len(won.calls) < len(wrong.calls) == 6


@pytest.mark.parametrize("power_per_turn", [True, False])
async def test_alphabet_sort(power_per_turn):
    def listing(messages, reverse=False):
        names = [
            name for each in messages if each["role"] == "user" for name in each["content"].split(": ")[1].split(", ")
        ]
        return f"<list>{', '.join(sorted(names, reverse=reverse))}</list>"

    environment = alphabet_sort.load_environment(min_turns=2, max_turns=2, power_per_turn=power_per_turn)
    perfect, half, backwards = await rewards(
        environment, [listing] * 2, [listing, "?"], [lambda m: listing(m, True)] * 2
    )
    assert (perfect, half) == (1, 0.5 if power_per_turn else 0.5**4)
    assert backwards < 0.05
