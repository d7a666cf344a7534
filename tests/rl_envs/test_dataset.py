import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from support.scripted import play, rewards

CLEAN = 'question,answer\n"Say 1, 2; then?",3\nCafé?,007\n'


@pytest.mark.parametrize(
    ("text", "args", "message"),
    [
        (CLEAN, {"rewards": {"exakt": 1}}, "Choose from: exact"),
        (CLEAN, {"rewards": {"regex": {"pattern": "("}}}, "rewards.regex.pattern"),
        (CLEAN, {"rewards": {"format": 1}}, "Set answer_tag"),
        (CLEAN, {"rewards": {"judge": {"model": "m"}}}, "rewards.judge.base_url"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(text, args, message, load):
    with pytest.raises(ValueError, match=message):
        load(text, **args)


@pytest.mark.parametrize(
    ("reward", "right", "wrong"),
    [
        ({"exact": 1}, " 3. ", "It is 3"),
        ({"contains": 1}, "It is 3, I think", "It is 31, 3.5, -3 or 1,3"),
        ({"numeric": 1}, "2 + 1 = $3.00", "3 or 4"),
        ({"numeric": {"tolerance": 0.1}}, "3.1", "3.11"),
        ({"regex": {"pattern": "^So"}}, "So it is", "And So"),
        ({"length": {"max_chars": 5}}, "short", " "),
    ],
)
async def test_each_reward_tells_right_from_wrong(reward, right, wrong, load):
    assert await rewards(load(CLEAN, rewards=reward), [right], [wrong]) == [1, 0]


async def test_tags_and_weights(load):
    environment = load(CLEAN, answer_tag="<a>", system_prompt="Count.", rewards={"exact": 2, "format": 0.5})
    assert await rewards(environment, ["4? <a>3</a>"], ["<a>4</a>"], ["3"]) == [2.5, 0.5, 0]
    assert environment.reward_range == (0, 2.5)
    assert environment.dataset[0]["prompt"][0]["content"] == "Count.\nPut your final answer between <a> and </a>."


async def test_a_reply_that_the_prompt_begins_is_read_with_its_beginning(load):
    messages = [{"role": "user", "content": "Three?"}, {"role": "assistant", "content": "<a>"}]
    environment = load(json.dumps({"prompt": messages, "answer": 3}), "a.jsonl", answer_tag="a")
    assert await rewards(environment, ["3</a>"], ["4</a>"]) == [1, 0]


async def test_a_judge_grades_and_one_that_evades_is_an_error(load):
    async def judge(request):
        text = (await request.json())["messages"][0]["content"]
        reply = json.loads(text[text.index("{") : text.rindex("}") + 1])["reply"]
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": reply}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", judge)
    async with TestServer(app) as server:
        environment = load(CLEAN, rewards={"judge": {"base_url": str(server.make_url("/v1")), "model": "judge"}})
        yes, no, evaded = await play(environment, ["**Yes.**"], ["no"], ['Not "sure"'])
    assert (yes.reward, no.reward) == (1, 0)
    assert "neither yes nor no" in evaded.parts[0].failure.error
