"""What becomes of a trained model: `rl serve`, `rl chat`, an export's tokenizer and a push."""

import os
import re
import signal
import subprocess
from contextlib import contextmanager

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from rl_checks import reference
from support.runs import COMMAND, WITHOUT_GPU, rl, rows, write_config
from support.stand_ins import Hub, json_server

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trying")
    (folder / "prompt.txt").write_text("Be brief.\n")
    settings = write_config(folder, tiny(), max_steps=3, learning_rate=1e-2)
    rl(*settings, "--env.0.system-prompt-file", folder / "prompt.txt")
    (folder / "prompt.txt").unlink()
    return folder / "run"


def plain_reply(model_dir, adapter, messages, max_tokens):
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = reference.load(model_dir, adapter).generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :]).removesuffix(tokenizer.eos_token)


@contextmanager
def serving(*arguments):
    variables = os.environ | WITHOUT_GPU | {"MY_KEY": "open sesame"}
    command = [*COMMAND, "serve", *map(str, arguments), "--port", "0", "-k", "MY_KEY"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+/v1", line)))
            yield openai.OpenAI(
                base_url=url, api_key="open sesame", max_retries=0, http_client=httpx.Client(trust_env=False)
            )
        finally:
            server.send_signal(signal.SIGINT)
        assert server.wait() == 0


@pytest.fixture(scope="module")
def client(run):
    with serving(run) as client:
        yield client


def test_a_config_names_a_system_prompt_and_the_run_keeps_its_text(run, tiny):
    rollout = rows(run / "rollouts/step_1.jsonl")[0]
    assert rollout["prompt"][0] == SYSTEM
    assert "Be brief." in AutoTokenizer.from_pretrained(tiny()).decode(rollout["turns"][0]["prompt_ids"])
    assert 'system_prompt = "Be brief."' in (run / "config.toml").read_text()


def test_the_openai_client_gets_the_trained_models_reply_streamed_and_not(client, run, tiny):
    assert [model.id for model in client.models.list()] == ["run", "base"]
    request = {"messages": [QUESTION], "temperature": 0, "max_tokens": 40}
    trained, base = (client.chat.completions.create(model=name, **request) for name in ("run", "base"))
    expected = plain_reply(tiny(), run / "final", [QUESTION], 40)
    assert trained.choices[0].message.content == expected != base.choices[0].message.content
    assert base.choices[0].message.content == plain_reply(tiny(), None, [QUESTION], 40)

    *chunks, last = client.chat.completions.create(
        model="run", stream=True, stream_options={"include_usage": True}, **request
    )
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert ("".join(pieces), chunks[-1].choices[0].finish_reason) == (expected, trained.choices[0].finish_reason)
    assert len(list(filter(None, pieces))) > 2
    assert last.usage == trained.usage


def test_a_stop_string_is_left_out_wherever_the_pieces_end(client):
    request = {"model": "base", "messages": [QUESTION], "seed": 1, "temperature": 0, "max_tokens": 30}
    whole = client.chat.completions.create(**request).choices[0].message.content
    stop = re.findall(r"[^\ufffd]{2}", whole)[-1]
    chunks = client.chat.completions.create(stream=True, stop=stop, **request)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.partition(stop)[0]


@pytest.mark.parametrize(
    ("fields", "status", "text"),
    [
        ({"model": "other"}, 404, "Choose from: run, base"),
        ({"frequency_penalty": 1}, 400, "frequency_penalty"),
        ({"messages": [{"role": "user", "content": "a" * 10**5}], "stream": True}, 400, "max_seq_len"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
            400,
            "data",
        ),
        ({"messages": []}, 400, "messages"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "key"),
        ({"extra_headers": {"Origin": "http://localhost:1"}}, 403, "web pages"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(client, fields, status, text):
    with pytest.raises(openai.APIStatusError, match=text) as refused:
        client.chat.completions.create(**{"model": "run", "messages": [QUESTION]} | fields)
    assert refused.value.status_code == status


def test_a_chat_has_the_runs_system_prompt_and_remembers_its_turns(run, tiny):
    from rl.console import printable

    typed = "Hello\nMore\n/new\nHello\n"
    done = subprocess.run(
        [*COMMAND, "chat", run], input=typed, env=os.environ | WITHOUT_GPU, capture_output=True, text=True
    )
    first = plain_reply(tiny(), run / "final", [SYSTEM, QUESTION], 12)
    later = [SYSTEM, QUESTION, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    expected = [first, plain_reply(tiny(), run / "final", later, 12), first]
    assert done.stdout == "".join(printable(reply.expandtabs()) + "\n" for reply in expected), done.stderr


def test_an_adapters_export_has_its_tokenizer(run, tiny, tmp_path):
    rl("export", run, "--output", tmp_path / "adapter")
    ours, original = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "adapter", tiny()))
    assert ours.apply_chat_template([QUESTION]) == original.apply_chat_template([QUESTION])


def test_a_push_is_private_and_never_lands_in_a_public_or_used_repository(run, tmp_path):
    hub = Hub()
    hub.is_private["me/open"], hub.files["me/open"] = False, {}
    with json_server(hub) as url:

        def push(name, *flags, status=0, token=Hub.TOKEN):
            variables = {"HF_ENDPOINT": url, "HF_TOKEN": token, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")}
            variables |= {"HF_HUB_DISABLE_XET": "1", "FORKSERVER_SKIPS": "rl", "NO_PROXY": "127.0.0.1"}
            done = rl("export", run, "--push", name, *flags, status=status, cwd=tmp_path, variables=variables)
            return done.stdout + done.stderr

        assert "needs a token" in push("mine", status=2, token="")
        assert "with --merge" in push("mine", status=2)
        assert "me/mine, which is private" in push("mine", "--merge")
        assert {"README.md", "model.safetensors", "tokenizer.json"} <= hub.files["me/mine"].keys()
        assert not [name for name, data in hub.files["me/mine"].items() if bytes(run.parents[1]) in data]
        assert not list(tmp_path.glob(".push-*"))

    from rl.export import push as module

    with json_server(hub) as url, pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        api = module.HfApi
        for name, token, text in [
            ("open", Hub.TOKEN, "is public"),
            ("mine", Hub.TOKEN, "not empty"),
            ("a", "b", "token"),
        ]:
            patch.setattr(module, "HfApi", lambda token=token: api(endpoint=url, token=token))
            with pytest.raises(module.InputError, match=text):
                module.HubRepository.prepare(name, public=False)
    assert hub.files["me/open"] == {}
