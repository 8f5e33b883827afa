"""The peers of `softmax_loss`, forward and backward."""

import functools

import torch
import torch.nn.functional as F

from bench.timing import select_fastest
from bench.utils import assert_close, compile_function, make_forward_backward
from examples.contrastive_lightgcn import TEMPERATURE
from fastmb import softmax_loss

CHUNK_SIZES = {"cpu": (64, 128, 256), "cuda": (512, 2048)}


def compute_loss_sum(queries, keys, targets):
    return F.cross_entropy(queries / TEMPERATURE @ keys.T, targets, reduction="sum")


def compute_chunked_loss(compute_chunk_loss, queries, keys, targets, chunk_size):
    """Run each chunk's backward pass at once, while its scores are in cache."""
    total = 0
    chunks = [chunk.requires_grad_() for chunk in queries.detach().split(chunk_size)]
    for chunk, chunk_targets in zip(chunks, targets.split(chunk_size), strict=True):
        loss = compute_chunk_loss(chunk, keys, chunk_targets) / len(queries)
        loss.backward()
        total += loss.detach()
    queries.grad = torch.cat([chunk.grad for chunk in chunks])
    return total


def compute_linear_cross_entropy(queries, keys, targets, chunk_size):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_size, chunking_method=None)
    return F.linear_cross_entropy(queries / TEMPERATURE, keys, targets, options=options)


def build_loss_functions(tensors, targets):
    """Return fastmb's function of `tensors`, the queries and the keys, and the checked baselines,
    each at its fastest chunk size."""

    def bind_inputs(function, **options):
        return make_forward_backward(lambda: function(*tensors, targets, **options), tensors)

    implementations = {
        "torch.compile": functools.partial(compute_chunked_loss, compile_function(compute_loss_sum))
    }
    if hasattr(F, "linear_cross_entropy"):  # torch 2.11 lacks it
        implementations["linear_cross_entropy"] = compute_linear_cross_entropy
    baselines = {}
    for name, implementation in implementations.items():
        variants = {
            f"{name}, {size} queries per chunk": bind_inputs(implementation, chunk_size=size)
            for size in CHUNK_SIZES[targets.device.type]
        }
        baselines.update([select_fastest(variants, targets.device)])
    baselines["eager PyTorch"] = bind_inputs(lambda *args: compute_loss_sum(*args) / len(targets))
    function = bind_inputs(softmax_loss, temperature=TEMPERATURE)
    for baseline in baselines.values():
        assert_close(function(), baseline())
    return function, baselines
