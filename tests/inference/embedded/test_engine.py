import random

import pytest
import torch

from inference.embedded import loading
from inference.embedded.engine import Engine
from inference.embedded.loading import load_runner
from inference.embedded.padded.runner import PaddedRunner
from inference.embedded.request import Request
from inference.embedded.tree.cuda_graphs import GraphCache
from inference.embedded.tree.runner import TreeRunner
from rl_checks import reference
from rl_checks.models import KINDS, build
from rl_torch import matmul


def start(model_dir, max_rows=64, cache_bytes=2**22, max_seq_len=1024, warn=pytest.fail):
    """Also a list that gets the number of positions in each pass."""
    runner = loading.load_runner(str(model_dir), "cpu", "float32", cache_bytes, max_seq_len, warn)
    passes = []
    runner.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    return Engine(runner, max_rows), passes


def run(engine, requests):
    for request in requests:
        engine.submit(request)
    while not all(request.finish_reason.done() for request in requests):
        engine.step()


def check_mixed_requests(engine, model_dir, adapters):
    rng, folders = random.Random(0), [None, *adapters]
    served = [folder and engine.runner.adapters.read(folder.name, folder) for folder in folders]
    text = rng.choices(range(256), k=300)
    prompts = [text[:1], text[:9], text[:30], text, text[5:8], [*text[:20], 1, 2]]
    requests = [Request(rng.choice(prompts), served[n % 3], rng.choice([1, 2, 7, 40]), seed=n) for n in range(36)]
    run(engine, requests)
    later = [Request(each.prompt_ids + each.sampled_ids + [7], each.adapter, 3) for each in requests[-6:]]
    run(engine, later)
    for number, folder in enumerate(folders):
        turns = (requests + later)[number::3]
        with torch.no_grad():
            for turn, expected in zip(turns, reference.logprobs(reference.load(model_dir, folder), turns), strict=True):
                assert turn.logprobs == pytest.approx(expected.tolist(), abs=5e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "cache_bytes"), [(5, 2**24), (64, 2**24), (64, 1)])
def test_requests_that_come_and_go_keep_exact_logprobs(tiny, adapter, kind, rows, cache_bytes):
    engine, _ = start(tiny(kind), rows, cache_bytes, max_seq_len=400)
    assert isinstance(engine.runner, PaddedRunner) == (kind in ("qwen3.5", "gemma2", "gpt_oss"))
    check_mixed_requests(engine, tiny(kind), [adapter(kind, 0), adapter(kind, 1)])


def test_decoding_reads_nothing_but_the_inputs_that_a_graph_would_be_given(tiny, adapter):
    """A replay here calls the first pass's function on the first pass's tensors, as a CUDA graph does."""
    captured = []
    graphs = GraphCache(lambda: lambda function: captured.append(function) or function)
    runner = TreeRunner(reference.load(tiny(), attention="sdpa"), 2**24, 400, graphs)
    check_mixed_requests(Engine(runner, 64), tiny(), [adapter("llama", 0), adapter("llama", 1)])
    assert 0 < len(captured) < 20


def test_a_tree_that_disagrees_with_the_plain_model_is_turned_off(tiny, adapter, monkeypatch):
    monkeypatch.setattr(loading, "takes_trees", lambda model: True)
    warnings = []
    engine, _ = start(tiny("gemma2"), warn=warnings.append)
    assert "prefix tree" in warnings[0]
    check_mixed_requests(engine, tiny("gemma2"), [adapter("gemma2", 0), adapter("gemma2", 1)])


def test_a_dropped_mask_turns_the_tree_off_in_bf16(tiny, monkeypatch):
    arguments = str(tiny("qwen2")), "cpu", "bfloat16", 2**22, 64
    assert isinstance(load_runner(*arguments, pytest.fail), TreeRunner)
    monkeypatch.setattr("inference.embedded.tree.attention._mask", lambda *_: None)
    assert isinstance(load_runner(*arguments, print), PaddedRunner)


@pytest.mark.parametrize("kind", ["llama", "qwen3.5"])
def test_a_groups_prompt_is_prefilled_once(tiny, kind):
    engine, passes = start(tiny(kind))
    run(engine, [Request(list(range(30, 50)), None, 3, temperature=100, seed=seed) for seed in range(8)])
    assert passes == [20, 8, 8]


def test_a_later_turn_computes_only_what_is_new_unless_the_weights_changed(tiny, adapter):
    engine, passes = start(tiny())
    run(engine, [first := Request(list(range(30, 50)), None, 3)])
    for weights in (None, engine.runner.adapters.read("next", adapter())):
        run(engine, [Request([*first.prompt_ids, *first.sampled_ids, 1, 2], weights, 1)])
    assert passes == [20, 1, 1, 3, 25]


def test_a_finished_row_is_replaced_while_the_others_go_on(tiny):
    engine, passes = start(tiny(), max_rows=2)
    run(engine, [Request([number] * 4, None, length) for number, length in enumerate((5, 3, 3), 1)])
    assert passes == [8, 2, 2, 1 + 4, 2, 1]


def test_with_little_memory_requests_take_turns(tiny):
    engine, passes = start(tiny(), cache_bytes=1, max_seq_len=30)
    run(engine, [Request([number] * 20, None, 2) for number in range(1, 4)])
    assert passes == [20, 1] * 3


def test_a_withdrawn_request_frees_its_row(tiny):
    engine, _ = start(tiny(), max_rows=1)
    engine.submit(withdrawn := Request([1, 2], None, 1000))
    engine.step()
    withdrawn.finish_reason.cancel()
    run(engine, [Request([1, 2], None, 5)])
    assert len(withdrawn.sampled_ids) == 1


def test_an_adapter_for_another_model_is_refused(tiny, adapter):
    with pytest.raises(ValueError, match="no linear layer"):
        start(tiny())[0].runner.adapters.read("other", adapter("qwen3.5"))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("prepacks", [False, True])
def test_both_matmul_libraries_agree_with_the_plain_model(tiny, monkeypatch, prepacks):
    monkeypatch.setattr("rl_torch.matmul.PREPACKS", prepacks)
    runner = load_runner(str(tiny()), "cpu", "float32", 2**20, 64, warn=pytest.fail)
    assert runner.model.lm_head.weight.isnan().all() == prepacks


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("kind", ["llama", "qwen3.5"])
def test_replaced_weights_reach_prepacked_layers_and_a_salt_parts_the_cache(kind, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_torch.matmul.PREPACKS", True)
    engine = Engine(load_runner(str(tiny(kind)), "cpu", "float32", 2**24, 64, pytest.fail), 4)
    for salt, folder in enumerate([tiny(kind), build(kind, tmp_path, initializer_range=0.1)]):
        engine.replace_weights(folder)
        engine.submit(request := Request(list(range(40, 60)), None, 5, cache_salt=str(salt)))
        while not engine.idle:
            engine.step()
        assert reference.mismatch(reference.load(folder), [request])[0] < 1e-8


@pytest.mark.skipif(not matmul.PACKS_IN_FP16, reason="this torch has no FBGEMM")
def test_weights_are_kept_in_fp16_only_while_that_loses_nothing(tiny, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(matmul, "PREPACKS", False)
    published = build("qwen2", tmp_path, torch.bfloat16)
    engine, _ = start(published)
    assert engine.runner.model.lm_head.weight.isnan().all()
    check_mixed_requests(engine, published, [adapter("qwen2", 0), adapter("qwen2", 1)])

    trained = tiny("qwen2")  # in fp32
    engine.replace_weights(trained)
    assert not engine.runner.model.lm_head.weight.isnan().any()
    run(engine, [request := Request(list(range(40, 60)), None, 5, cache_salt="new")])
    assert reference.mismatch(reference.load(trained), [request])[0] < 1e-10
