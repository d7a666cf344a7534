"""`rl gepa` on the real SmolLM2, with a scripted model to reflect."""

import re

from support.runs import rl
from support.stand_ins import chat_model

REWRITES = ["Write a long essay.", "Answer with a single word from the text, and nothing else."]


def test_a_better_prompt_raises_the_held_out_score(tmp_path):
    rewrites = iter(REWRITES * 50)
    with chat_model(lambda messages: f"```\n{next(rewrites)}\n```") as url:
        said = rl(
            *("gepa", "one-word", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "--sampling.max-tokens", 6),
            *("--env.0.system-prompt", "You are a poet.", "--max-seq-len", 256),
            *("--gepa.reflection-client.base-url", url, "--gepa.max-calls", 200),
            cwd=tmp_path,
        ).stdout
    print(said)
    assert re.search(r"done: the prompt is better; reward on 200 examples", said)
