import random

import pytest
import torch

from inference.engine import Engine, Request
from inference.model import load_model
from support import reference
from support.models import KINDS


def start(model_dir, max_rows=64, cache_bytes=2**30):
    engine = Engine(load_model(str(model_dir), "cpu", "float32"), max_rows, cache_bytes)
    shapes = []
    engine.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    return engine, shapes


def run(engine, requests):
    for request in requests:
        engine.submit(request)
    while not all(request.finish_reason.done() for request in requests):
        engine.step()


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_come_and_go_keep_exact_logprobs(tiny, adapter, kind):
    (engine, _), rng = start(tiny(kind), max_rows=5), random.Random(0)
    folders = [None, adapter(kind, 0), adapter(kind, 1)]
    served = [folder and engine.adapters.read(folder.name, folder) for folder in folders]
    prompts = [rng.choices(range(256), k=length) for length in (1, 3, 9, 30)]
    requests = [Request(rng.choice(prompts), served[n % 3], rng.choice([1, 2, 7, 80]), seed=n) for n in range(24)]
    run(engine, requests)
    for number, folder in enumerate(folders):
        turns = requests[number::3]
        with torch.no_grad():
            for turn, expected in zip(
                turns, reference.logprobs(reference.load(tiny(kind), folder), turns), strict=True
            ):
                assert turn.logprobs == pytest.approx(expected.tolist(), abs=5e-4)


def test_a_groups_prompt_is_prefilled_once(tiny):
    engine, shapes = start(tiny())
    run(engine, [Request(list(range(20)), None, 3, seed=seed) for seed in range(8)])
    assert shapes == [(1, 20), (8, 1), (8, 1)]


def test_a_finished_row_is_replaced_while_the_others_go_on(tiny):
    engine, shapes = start(tiny(), max_rows=2)
    run(engine, [Request([1, 2], None, length) for length in (5, 3, 3)])
    assert shapes == [(1, 2), (2, 1), (2, 1), (2, 1), (2, 1)]


def test_with_little_memory_requests_take_turns(tiny):
    engine, shapes = start(tiny(), cache_bytes=1)
    run(engine, [Request([1, 2], None, 2) for _ in range(3)])
    assert shapes == [(1, 2), (1, 1), (1, 1), (1, 1)]


def test_a_withdrawn_request_frees_its_row(tiny):
    engine, _ = start(tiny(), max_rows=1)
    engine.submit(withdrawn := Request([1, 2], None, 1000))
    engine.step()
    withdrawn.finish_reason.cancel()
    run(engine, [Request([1, 2], None, 5)])
    assert len(withdrawn.sampled_ids) == 2


def test_an_adapter_for_another_model_is_refused(tiny, adapter):
    with pytest.raises(ValueError, match="no linear layer"):
        start(tiny())[0].adapters.read("other", adapter("qwen3.5"))
