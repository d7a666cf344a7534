"""`rl gepa`, with a scripted model to reflect."""

import re

from support.runs import rl, rows
from support.stand_ins import chat_model

VERIFIERS_FILE = """
model = "pupil"
reflection_model = "critic"
api_base_url = "{url}"
[[env]]
env_id = "dataset"
env_args = {{ path = "words.csv", system_prompt = "Repeat the word.", eval_fraction = 0.25 }}
[gepa]
max_calls = 40
num_train = 10
num_val = 10
"""


def search(folder, critic, status=0):
    """The pupil shouts only if it is told to, and shouting is right."""
    (folder / "words.csv").write_text("question,answer\n" + "".join(f"word{n},word{n}!{n}\n" for n in range(100)))
    asked = []

    def reply(messages):
        asked.append(messages)
        if messages[0]["role"] != "system":
            return critic
        word = messages[-1]["content"]
        return f"{word}!{word[4:]}" if "Shout" in messages[0]["content"] else word

    with chat_model(reply) as url:
        (folder / "gepa.toml").write_text(VERIFIERS_FILE.format(url=url))
        done = rl("gepa", "@", "gepa.toml", "--output-dir", "found", cwd=folder, status=status)
    return done.stdout + done.stderr, asked


def test_it_finds_a_better_prompt_and_scores_it_on_examples_that_the_search_never_saw(tmp_path):
    said, asked = search(tmp_path, "```\nShout it.\n```")
    assert (tmp_path / "found/system_prompt.txt").read_text() == "Shout it.\n"
    assert re.search(r"the prompt is better; .* 0.000 before, 1.000 after", said)

    before, after = (rows(tmp_path / f"found/evals/dataset-eval-step_{step}.jsonl") for step in (0, 1))
    assert [each["prompt"][0]["content"] for each in (before[0], after[0])] == ["Repeat the word.", "Shout it."]
    during_search = str(asked[len(before) : -len(after)])
    assert "The expected answer is: word" in during_search
    assert {each["prompt"][-1]["content"] for each in after}.isdisjoint(re.findall(r"word\d+", during_search))

    assert "holds no training run" in rl("submit", "--resume", "found", cwd=tmp_path, status=2).stderr


def test_a_reflection_model_that_refuses_ends_the_search(tmp_path):
    said, asked = search(tmp_path, 401, status=1)
    assert "the reflection model gave no answer" in said
    assert sum(messages[0]["role"] != "system" for messages in asked) == 1


def test_an_unfinished_reflection_is_no_prompt(tmp_path):
    said, _ = search(tmp_path, "<think>Shout? Let me", status=1)
    assert "empty or cut off" in said
    assert not (tmp_path / "found/system_prompt.txt").exists()
