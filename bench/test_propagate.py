"""MB-CGCN's cascade on Tmall, forward and backward: eager, and on a GPU also as a CUDA graph.

Each `*_case` fixture checks its steps once for both modes, and returns the last arguments of
`compare_steps`.
"""

import functools

import pytest
import torch

from bench import torch_ops
from bench.cascade import make_baseline_step, make_step
from bench.modes import FASTEST_METHODS, MODES, compare_steps
from bench.utils import assert_close, warn_skipped_baseline
from fastmb import CascadeGCN


def build_cascade(load_dataset, device):
    model = CascadeGCN(load_dataset("tmall").train, dim=64, layers=(2, 4, 3)).to(device)
    weights = load_dataset("tmall").recommender.fitted.weights
    for name in ("user_embedding.weight", "item_embedding.weight"):
        model.get_parameter(name).data.copy_(weights[f"encoder.{name}"])
    # At this scale every block contributes to the output, so the checks cover all of them.
    for transforms in (model.user_transforms, model.item_transforms):
        torch.nn.init.normal_(transforms, std=model.dim**-0.5)
    return model


@pytest.fixture(scope="module")
def float32_case(load_dataset, device):
    model = build_cascade(load_dataset, device)
    step = make_step(model, model)
    baselines = {method: make_baseline_step(model, method) for method in FASTEST_METHODS}
    slow_baselines = {"torch.sparse.mm": make_baseline_step(model, "torch.sparse.mm")}
    try:
        slow_baselines["PyG LGConv"] = make_baseline_step(model, "PyG LGConv")
    except (ImportError, AttributeError):  # PyG uses names that newer torch lacks
        warn_skipped_baseline("PyG LGConv")
    for baseline in (baselines | slow_baselines).values():
        assert_close(step(), baseline(), 1e-4)
    return "CascadeGCN (2, 4, 3), tmall", step, baselines, slow_baselines


@pytest.mark.parametrize("mode", MODES)
def test_cascade_float32_time(compare, float32_case, mode):
    compare_steps(compare, mode, *float32_case)


@pytest.fixture(scope="module")
def bfloat16_case(load_dataset, device):
    model = build_cascade(load_dataset, device)
    step = make_step(model, torch.autocast(device.type, torch.bfloat16)(model), torch.bfloat16)
    baselines = {
        "fastmb, in fp32": make_step(model, model),
        "embedding_bag, in fp32": make_baseline_step(model, "embedding_bag"),
    }
    for method in FASTEST_METHODS if device.type == "cuda" else ["embedding_bag"]:
        baselines[method] = make_baseline_step(model, method, torch.bfloat16)
    expected = baselines["embedding_bag, in fp32"]()
    for function in (step, *baselines.values()):
        assert_close(function(), expected, 2e-2)
    return "The cascade under bf16 autocast", step, baselines


@pytest.mark.parametrize("mode", MODES)
def test_cascade_bfloat16_time(compare, bfloat16_case, mode):
    compare_steps(compare, mode, *bfloat16_case)


@pytest.fixture(scope="module")
def edge_weights_case(load_dataset, device):
    model = build_cascade(load_dataset, device)
    weights = [(torch.rand(graph.num_edges, device=device) > 0.1).float() for graph in model.graphs]
    step = make_step(model, functools.partial(model, edge_weights=weights))

    def run_baseline(builders):
        layers = [
            build_layer(weight) for build_layer, weight in zip(builders, weights, strict=True)
        ]
        return torch_ops.run_cascade(model, layers)

    baselines = {}
    for method in FASTEST_METHODS:
        builders = [torch_ops.make_weighted_layer_builder(graph, method) for graph in model.graphs]
        baselines[method] = make_step(model, functools.partial(run_baseline, builders))
        assert_close(step(), baselines[method](), 1e-4)
    return "The cascade with edge weights", step, baselines


@pytest.mark.parametrize("mode", MODES)
def test_cascade_edge_weights_time(compare, edge_weights_case, mode):
    compare_steps(compare, mode, *edge_weights_case)
