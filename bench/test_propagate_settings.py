"""The CUDA propagation under each of its launch settings, against the default settings."""

import functools
import itertools
from unittest import mock

import pytest
import torch

from bench.datasets import SHAPES
from bench.utils import assert_close
from fastmb import BipartiteGraph, propagate
from fastmb.ops import graph_tasks

GRAPHS = [(name, behavior) for name, (_, _, counts) in SHAPES.items() for behavior in counts]
SETTINGS = list(
    itertools.starmap(graph_tasks.TaskSettings, itertools.product((32, 64, 128), (16, 32, 64, 128)))
)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "behavior"), GRAPHS)
def test_propagate_task_settings_time(compare, load_dataset, device, name, behavior, dtype):
    matrix = load_dataset(name).train[behavior]
    embeddings = [
        torch.randn(row_count, 64, device=device, dtype=dtype) for row_count in matrix.shape
    ]

    def make_call():
        graph = BipartiteGraph(matrix).to(device)
        return functools.partial(propagate, graph, *embeddings, layers=4, backend="cuda")

    default_call, calls = make_call(), {}
    for settings in SETTINGS:
        with mock.patch.object(graph_tasks, "choose_task_settings", return_value=settings):
            label = "{} tasks per block, segments of {}".format(*settings)
            calls[label] = make_call()
        assert_close(calls[label](), default_call(), 1e-5 if dtype == torch.float32 else 1e-2)
    compare.time_replayed(f"propagate, 4 layers, {name} {behavior}, {dtype}", default_call, calls)
