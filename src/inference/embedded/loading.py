"""Loads a transformers model into the fastest runner that agrees with its plain forward pass."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from inference.embedded.engine import Runner
from inference.embedded.padded.runner import RowRunner
from inference.embedded.request import Request
from inference.embedded.tree.cuda_graphs import Graphs, cuda_capture
from inference.embedded.tree.runner import TreeRunner
from rl_torch.layers import takes_trees
from rl_torch.matmul import fp32_logits, prepack
from rl_torch.precision import other_rounding

# The mean difference of logprobs passes if it is at most this floor plus so many times what rounding alone causes.
FLOOR = {"float32": 1e-3, "float16": 5e-3, "bfloat16": 2e-2}
NOISE_FACTOR = 2
PROMPTS = [[11, 12, 13, 14, 15], [11, 12, 13, 16], [17]]
NEXT_TOKEN = 18


def load_runner(
    model_dir: str,
    device: str,
    dtype: str,
    cache_bytes: int,
    max_seq_len: int,
    warn: Callable[[str], None],
    trust_remote_code: bool = False,
) -> Runner:
    for with_graphs in (True, False) if device == "cuda" else (False,):
        model = _load(model_dir, device, dtype, trust_remote_code)
        if not takes_trees(model):
            logging.info("this model cannot take a prefix tree, so each request is a padded row")
            return RowRunner(model, cache_bytes)
        try:
            return _checked_tree_runner(model, cache_bytes, max_seq_len, with_graphs, FLOOR[dtype])
        except Exception:
            logging.exception("the fast path failed")
        path = "CUDA graphs" if with_graphs else "prefix tree"
        warn(f'the fast path "{path}" fails, or disagrees with the plain model, and is off. Sampling is slower.')
        del model
    return RowRunner(_load(model_dir, device, dtype, trust_remote_code), cache_bytes)


def _load(model_dir: str, device: str, dtype: str, trust_remote_code: bool) -> Any:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans afresh for every length, and ours change with each token
    model = AutoModelForCausalLM.from_pretrained(
        model_dir, dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code
    )
    model = model.to(device).eval()
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA would drop the cap
    if dtype != "float32":  # as in the trainer
        head = model.get_output_embeddings()
        head.forward = lambda hidden: fp32_logits(hidden, head)
    return model.requires_grad_(False)


def _checked_tree_runner(model: Any, cache_bytes: int, max_seq_len: int, with_graphs: bool, floor: float) -> Runner:
    expected = _plain_logits(model)
    with other_rounding(model):
        tolerance = floor + NOISE_FACTOR * _difference(_plain_logits(model), expected)
    for layer in model.modules():
        if type(layer) is nn.Linear:
            prepack(layer)
    runner = TreeRunner(model, cache_bytes, max_seq_len, Graphs(cuda_capture()) if with_graphs else None)
    requests = [Request(prompt, None, 2) for prompt in PROMPTS]
    for request in requests:
        runner.admit(request)
    for wanted in expected:
        with torch.inference_mode():
            logits, rows = runner.logits(requests)
        difference = _difference(logits[rows], wanted)
        if not difference <= tolerance:
            raise ValueError(f"logprobs differ from the plain model's by {difference:.2g}")
        for request in requests:
            request.record(NEXT_TOKEN, 0.0)
    for request in requests:
        runner.release(request)
    return runner


def _plain_logits(model: Any) -> Tensor:
    """The logits after each prompt and after one more token, as [2, prompts, vocabulary]."""
    rows = [torch.tensor([[*prompt, NEXT_TOKEN]], device=model.device) for prompt in PROMPTS]
    return torch.stack([model(input_ids=ids).logits[0, -2:] for ids in rows], 1)


def _difference(logits: Tensor, expected: Tensor) -> float:
    return (logits.log_softmax(-1) - expected.log_softmax(-1)).abs().mean().item()
