"""A CPU version of the flash kernel behind torch's `varlen_attn`, by its documented rules. Only GPUs have one."""

import functools
import itertools

import torch


def weights_of(query, key, scale, window_size_left, window_size_right):
    """For one example, by head. With fewer queries than keys, the last query belongs to the last key."""
    distances = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    is_seen = torch.ones_like(distances, dtype=torch.bool)
    if window_size_left >= 0:
        is_seen &= distances <= window_size_left
    if window_size_right >= 0:
        is_seen &= -distances <= window_size_right
    return (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~is_seen, -torch.inf).softmax(-1)


def examples(query, key, value, query_borders, key_borders, longest_query, longest_key):
    """Yields each example's states, with keys and values for every head."""
    assert query_borders.dtype == key_borders.dtype == torch.int32 and query.dtype == key.dtype == value.dtype
    assert (query_borders[-1], key_borders[-1]) == (len(query), len(key))
    assert query_borders.diff().max() <= longest_query and key_borders.diff().max() <= longest_key
    group = query.shape[1] // key.shape[1]
    borders = zip(itertools.pairwise(query_borders.tolist()), itertools.pairwise(key_borders.tolist()), strict=True)
    for queries, keys in borders:
        shared = (states[slice(*keys)].repeat_interleave(group, 1) for states in (key, value))
        yield slice(*queries), query[slice(*queries)], *shared


def forward(*given, scale=None, window_size_left=-1, window_size_right=-1, **_):
    query = given[0]
    scale = scale or query.shape[-1] ** -0.5
    outputs = []
    for _, queries, keys, values in examples(*given[:7]):
        weights = weights_of(queries, keys, scale, window_size_left, window_size_right)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    unused = [torch.empty(0) for _ in range(3)]
    return torch.cat(outputs).contiguous(), torch.zeros(query.shape[1], len(query)), *unused


def backward(upstream, query, key, value, output, _, *given, scale=None, window_size_left=-1, window_size_right=-1):
    scale = scale or query.shape[-1] ** -0.5
    by_query, by_key, by_value = [], [], []
    for rows, queries, keys, values in examples(query, key, value, *given[:4]):
        weights = weights_of(queries, keys, scale, window_size_left, window_size_right)
        by_weights = torch.einsum("qhd,khd->hqk", upstream[rows], values)
        by_scores = weights * (by_weights - (by_weights * weights).sum(-1, keepdim=True)) * scale
        by_query.append(torch.einsum("hqk,khd->qhd", by_scores, keys))
        by_key.append(torch.einsum("hqk,qhd->khd", by_scores, queries))
        by_value.append(torch.einsum("hqk,qhd->khd", weights, upstream[rows]))
    shared = (torch.cat(parts).unflatten(1, (key.shape[1], -1)).sum(2).contiguous() for parts in (by_key, by_value))
    return torch.cat(by_query).contiguous(), *shared


@functools.cache
def register():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return library


def install():
    from sweeper.training.kernels import varlen

    register()
    varlen.DEVICE_TYPES = ("cpu",)
