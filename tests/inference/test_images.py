"""Both engines sample from prompts with images as plain transformers + PEFT would."""

import asyncio
import os

import pytest
import torch
from PIL import Image

from orchestrator.chat.template import ChatTemplate
from orchestrator.worker.protocol import TurnRequest
from rl_core.config import Sampling
from rl_core.images.decoding import decode
from rl_core.images.store import PREFIX, ImageStore, image_part, key_of
from rl_core.messages import Turn, Weights
from rl_core.network.client import InferenceClient
from support import vision
from support.servers import serve

TURNED = Image.Exif()
TURNED[0x0112] = 6
FILES = [
    vision.picture(1),
    vision.picture(2),  # it has the ids of the first
    vision.picture(3, (16, 48), "RGBA"),
    vision.picture(4, kind="JPEG", exif=TURNED),
]
CASES = [
    ("embedded", "qwen3_vl"),
    pytest.param("embedded", "qwen3_5", marks=pytest.mark.tier(2)),
    ("vllm", "idefics3"),
    pytest.param("vllm", "qwen3_vl", marks=pytest.mark.tier(3)),
    *(pytest.param("vllm", kind, marks=pytest.mark.tier(3)) for kind in ("qwen2_vl", "qwen2_5_vl")),
]


async def sample_and_score(address, adapter, chat, prompts):
    weights, sampling = Weights("policy", 0), Sampling(max_tokens=6, top_k=8)
    async with InferenceClient(address) as client:
        await client.load_adapter(weights.name, adapter)

        def sample(ids):
            return client.sample(weights, ids, sampling, 0, ignore_eos=True, with_images=chat.for_server(ids))

        turns = await asyncio.gather(*map(sample, prompts))
        turns += [await sample(ids) for ids in prompts]  # a prefix cache now has them
        ids = prompts[-1] + [40, 41, 42]
        return turns, await client.score(weights.name, ids, 1, with_images=chat.for_server(ids))


@pytest.mark.parametrize(("backend", "kind"), CASES)
@torch.no_grad()
def test_logprobs_with_images_are_those_of_transformers(backend, kind, seeing, tmp_path, request):
    if (backend, kind) == ("vllm", "qwen3_vl") and os.environ.get("TEST_VLLM") != "0.32.0":
        pytest.skip("the CPU build of vLLM 0.29 cannot start this family")
    (model_dir, adapter), store = seeing(kind), ImageStore(tmp_path / "images")
    chat = ChatTemplate(str(model_dir), False, vision.SEEING, store)
    parts = [image_part(PREFIX + store.add(file)) for file in FILES]
    question = {"type": "text", "text": "What is this? It is long enough for a block of a cache."}
    contents = [[question], *([part, question] for part in parts), [parts[0], question, parts[2], parts[0]]]
    prompts = [
        chat.prompt_ids(TurnRequest(0, 0, 0, [{"role": "user", "content": each}]), [], None) for each in contents
    ]

    inference = {"python": request.getfixturevalue("vllm_python")} if backend == "vllm" else {}
    with serve(model_dir, tmp_path / "run", settings={"images": {}}, backend=backend, **inference) as address:
        turns, scores = asyncio.run(sample_and_score(address, adapter, chat, prompts))

    (plain_files := tmp_path / "plain").mkdir()
    for file in FILES:
        decode(file).save(plain_files / key_of(file), "PNG")
    model, processor = vision.load(model_dir, adapter), vision.processor_of(model_dir)
    for turn in turns:
        if model.config.image_token_id not in turn.sampled_ids:  # which transformers would take for an image
            expected = vision.logprobs(model, processor, turn, plain_files, top_k=8)
            assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    expected = vision.logprobs(model, processor, Turn(prompts[-1], [40, 41, 42], [], "stop", 0), plain_files)
    assert scores[-3:] == pytest.approx(expected.tolist(), abs=1e-3)
