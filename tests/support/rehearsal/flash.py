"""CPU kernels behind torch's real FlashAttention operators, so that their schemas and their derivative are used.

As FlashAttention documents it, the causal mask and the window are aligned with the last key.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.nn.attention.bias import causal_lower_right


@contextmanager
def flash_attention_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


def forward(query, key, value, query_starts, key_starts, max_queries, max_keys, dropout, causal, debug, **settings):
    output, log_sums = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for queries, keys in sequences(query, key, query_starts, key_starts, max_queries, max_keys):
        scores = masked_scores(query[queries], key[keys], causal, **settings)
        log_sums[:, queries] = scores.logsumexp(-1)
        output[queries] = (scores.softmax(-1) @ by_head(value[keys], query)).transpose(0, 1)
    seed, offset = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, log_sums, seed, offset, query.new_empty(0)


def backward(upstream, query, key, value, output, log_sums, *layout, **settings):
    *bounds, _dropout, causal, _seed, _offset = layout
    of_query, of_key, of_value = map(torch.zeros_like, (query, key, value))

    def summed_over_shared_heads(gradient):
        return gradient.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    for queries, keys in sequences(query, key, *bounds):
        weights = (masked_scores(query[queries], key[keys], causal, **settings) - log_sums[:, queries, None]).exp()
        of_output = by_head(upstream[queries], query)
        mean = (of_output * by_head(output[queries], query)).sum(-1, keepdim=True)
        of_scores = weights * (of_output @ by_head(value[keys], query).mT - mean) * settings["scale"]
        of_query[queries] = (of_scores @ by_head(key[keys], query)).transpose(0, 1)
        of_key[keys] = summed_over_shared_heads(of_scores.mT @ by_head(query[queries], query))
        of_value[keys] = summed_over_shared_heads(weights.mT @ of_output)
    return of_query, of_key, of_value


def sequences(query, key, query_starts, key_starts, max_queries, max_keys):
    """The rows of each sequence. It refuses what the real kernel would refuse or misread."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert (query.dtype, query.stride(-1), key.stride(-1), query.shape[-1] % 8) == (key.dtype, 1, 1, 0)
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    assert query_starts.diff().max() <= max_queries and key_starts.diff().max() <= max_keys
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        yield slice(*queries), slice(*keys)


def by_head(rows, query):
    """[tokens, heads, size] becomes [the query's heads, tokens, size], in fp32."""
    return rows.float().repeat_interleave(query.shape[1] // rows.shape[1], 1).transpose(0, 1)


def masked_scores(query, key, causal, scale, window_size_left=None, window_size_right=None):
    assert causal and not window_size_right
    seen = causal_lower_right(len(query), len(key))._materialize()
    if window_size_left is not None:
        seen = seen.triu(len(key) - len(query) - window_size_left)
    return (by_head(query, query) @ by_head(key, query).mT * scale).masked_fill(~seen, -torch.inf)
