import re

import pytest

from rl_envs import wiki_search
from support.scripted import call, play

TOWNS = {f"Town{letter}": f"Mayor{letter}" for letter in "abcdefghijklmnopqrst"}
PLAYER = [
    lambda messages: call("search", query=messages[-1]["content"]),
    lambda messages: call("read", page=int(re.search(r"page (\d+)", messages[-1]["content"])[1])),
    lambda messages: f"<answer>the {re.search('is run by (.+)[.]', messages[-1]['content'])[1]}</answer>",
]


def article(town):
    return "A quiet place. " * 20 + f"{town} is run by {TOWNS[town]}."


async def test_searching_and_reading_a_folder_earns_full_reward(tmp_path):
    for town in TOWNS:
        (tmp_path / f"{town}.md").write_text(article(town))
    (tmp_path / "q.csv").write_text(
        "question,answer\n" + "".join(f"Who runs {town}?,{it}\n" for town, it in TOWNS.items())
    )
    environment = wiki_search.load_environment(
        corpus_dir=str(tmp_path), questions=str(tmp_path / "q.csv"), num_questions=9
    )
    assert (len(environment.dataset), len(environment.eval_dataset)) == (9, 2)

    lost = [call("search", query="?"), call("read", page=-1), f"<answer>{' '.join(TOWNS.values())}</answer>"]
    right, wrong = await play(environment, PLAYER, lost)
    assert (right.reward, wrong.reward) == (1, 0)
    assert [each["content"] for each in wrong.completion[1::2]] == ["No page matches.", "There is no page -1."]


async def test_the_default_corpus_is_read_in_squads_form(monkeypatch):
    rows = [
        {"title": town, "context": article(town), "question": "Who runs it?", "answers": {"text": ["nobody", mayor]}}
        for town, mayor in TOWNS.items()
    ]
    monkeypatch.setattr(wiki_search, "load_dataset", lambda name, split: rows[:15] if split == "train" else rows[15:])
    assert (await play(wiki_search.load_environment(), PLAYER))[0].reward == 1


def test_a_folder_without_documents_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"holds no \.txt or \.md"):
        wiki_search.load_environment(corpus_dir=str(tmp_path), questions="q.csv")
