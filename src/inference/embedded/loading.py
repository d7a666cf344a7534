"""Loads a transformers model into the fastest runner that agrees with its plain forward pass."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from inference.embedded.engine import Runner
from inference.embedded.padded.runner import PaddedRunner
from inference.embedded.request import Request
from inference.embedded.tree.cuda_graphs import GraphCache, cuda_capture
from inference.embedded.tree.runner import TreeRunner
from rl_core.model.setup import ModelSetup
from rl_torch.layers import takes_trees
from rl_torch.loading import load_model
from rl_torch.matmul import fp32_logits, prepack
from rl_torch.precision import other_rounding
from rl_torch.vision import NoVision, vision_of

# The mean difference of logprobs passes if it is at most this floor plus so many times what rounding alone causes.
TOLERANCE_FLOOR = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2}
NOISE_FACTOR = 2
CHECK_PROMPTS = [[11, 12, 13, 14, 15], [11, 12, 13, 16], [17]]
CHECK_NEXT_TOKEN = 18


def load_runner(
    model_dir: str,
    device: str,
    dtype: str,
    cache_bytes: int,
    max_seq_len: int,
    warn: Callable[[str], None],
    trust_remote_code: bool = False,
    setup: ModelSetup | None = None,
) -> Runner:
    """Tries a prefix tree with CUDA graphs, then one without them, and then padded rows."""
    setup = setup or ModelSetup()
    graph_choices = [True, False] if device == "cuda" else [False]
    for with_graphs in graph_choices:
        model = _load_model(model_dir, device, dtype, setup, trust_remote_code)  # afresh, since an attempt alters it
        vision = vision_of(model, model_dir, setup)
        if not takes_trees(model):
            logging.info("this model cannot take a prefix tree, so each request is a padded row")
            return PaddedRunner(model, cache_bytes, vision)
        try:
            return _checked_tree_runner(model, vision, cache_bytes, max_seq_len, with_graphs, TOLERANCE_FLOOR[dtype])
        except Exception:
            logging.exception("the fast path failed")
        path = "CUDA graphs" if with_graphs else "prefix tree"
        warn(f'the fast path "{path}" fails, or disagrees with the plain model, and is off. Sampling is slower.')
        del model, vision  # so that two models are never in memory
    model = _load_model(model_dir, device, dtype, setup, trust_remote_code)
    return PaddedRunner(model, cache_bytes, vision_of(model, model_dir, setup))


def _load_model(model_dir: str, device: str, dtype: str, setup: ModelSetup, trust_remote_code: bool) -> Any:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans afresh for every length, and ours change with each token
    model = load_model(model_dir, getattr(torch, dtype), torch.device(device), setup, trust_remote_code).to(device)
    if dtype != "float32":  # the logits are in fp32 all the same, as in the trainer
        head = model.get_output_embeddings()
        head.forward = lambda hidden: fp32_logits(hidden, head)
    return model.requires_grad_(False)


def _checked_tree_runner(
    model: Any, vision: NoVision, cache_bytes: int, max_seq_len: int, with_graphs: bool, floor: float
) -> Runner:
    """Returns a tree runner, or raises if it disagrees with the plain model."""
    expected = _plain_logits(model)
    with other_rounding(model):
        rounding_noise = _logprob_difference(_plain_logits(model), expected)

    for layer in model.modules():
        if type(layer) is nn.Linear:
            prepack(layer)
    graphs = GraphCache(cuda_capture) if with_graphs else None
    runner = TreeRunner(model, cache_bytes, max_seq_len, graphs, vision)
    _check_logits(runner, expected, tolerance=floor + NOISE_FACTOR * rounding_noise)
    return runner


def _check_logits(runner: Runner, expected: Tensor, tolerance: float) -> None:
    """Runs a prefill step and a decoding step, and raises if the logits of either are not as expected."""
    requests = [Request(prompt, adapter=None, max_tokens=2) for prompt in CHECK_PROMPTS]
    for request in requests:
        runner.admit(request)
    for expected_of_step in expected:
        with torch.inference_mode():
            logits, rows = runner.next_token_logits(requests)
        difference = _logprob_difference(logits[rows], expected_of_step)
        if not difference <= tolerance:  # so that NaN fails too
            raise ValueError(f"logprobs differ from the plain model's by {difference:.2g}")
        for request in requests:
            request.append_token(CHECK_NEXT_TOKEN, 0.0)
    for request in requests:
        runner.release(request)


def _plain_logits(model: Any) -> Tensor:
    """Returns the logits after each prompt and after one more token, as [2, prompts, vocabulary]."""
    rows = [torch.tensor([*prompt, CHECK_NEXT_TOKEN]) for prompt in CHECK_PROMPTS]
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)  # on the right, where no real token sees it
    logits = model(input_ids=padded.to(model.device)).logits
    last_two = [logits[number, len(row) - 2 : len(row)] for number, row in enumerate(rows)]
    return torch.stack(last_two, dim=1)


def _logprob_difference(logits: Tensor, expected: Tensor) -> float:
    return (logits.log_softmax(-1) - expected.log_softmax(-1)).abs().mean().item()
