"""Each CPU kernel against the machine's peak multiply-add rate or memory bandwidth."""

import ctypes
import runpy
from unittest import mock

import pytest
import torch

from bench.cascade import make_baseline_step, make_step
from bench.utils import POWER_LAW_SIZES, assert_close, generate_power_law_data
from fastmb import BipartiteGraph, CascadeGCN, chcf_loss, diagnostics, propagate, rank_of, top_k
from tests.native.build import build_module


@pytest.fixture(scope="module")
def limits_library(device, pytestconfig):
    """limits.cpp, compiled with the flags that setup.py uses for this instruction set."""
    instruction_set = diagnostics.get_instruction_set()
    if device.type != "cpu" or instruction_set not in ("avx2", "avx512"):
        pytest.skip("needs AVX2 or AVX-512")
    with mock.patch("setuptools.setup"):
        setup_globals = runpy.run_path(str(pytestconfig.rootpath / "setup.py"))
    flags = ["-O3", "-fvisibility=default", *setup_globals["INSTRUCTION_SETS"][instruction_set]]
    return ctypes.CDLL(str(build_module("limits", "bench/limits.cpp", flags)))


@pytest.mark.parametrize("op", ["chcf_loss", "top_k (k = 10)", "rank_of"])
def test_op_time_against_multiply_add_limit(compare, load_dataset, limits_library, op):
    tensors, positives, options = load_dataset("taobao").capture_loss_inputs(512)
    user_emb, item_emb = tensors[:2]
    top_items = top_k(user_emb, item_emb, 1)[1]
    assert (rank_of(user_emb, item_emb, top_items) == 1).float().mean() > 0.99
    function, product_count = {
        "chcf_loss": (lambda: chcf_loss(*tensors, positives, **options), 3),
        "top_k (k = 10)": (lambda: top_k(user_emb, item_emb, 10), 1),
        "rank_of": (lambda: rank_of(user_emb, item_emb, top_items), 1),
    }[op]
    multiply_add_count = ctypes.c_int64(product_count * user_emb.numel() * len(item_emb))

    def run_multiply_adds():
        limits_library.multiply_add(multiply_add_count, torch.get_num_threads())

    compare(
        f"{op} on taobao, 512 users, against the float32 multiply-add limit",
        function,
        {f"{product_count} × GEMM at the peak rate": run_multiply_adds},
    )


def make_table_reader(limits_library, graph, layer_count):
    """Return a function that reads, in order, as many bytes as `layer_count` layers gather."""
    node_emb = torch.rand(graph.num_users + graph.num_items, 64)
    pass_count = round(layer_count * len(graph.indices) / len(node_emb))
    return lambda: limits_library.read_table(
        ctypes.c_void_p(node_emb.data_ptr()),
        ctypes.c_int64(node_emb.numel()),
        pass_count,
        torch.get_num_threads(),
    )


@pytest.mark.parametrize(
    "size",
    [None, *POWER_LAW_SIZES[:2], pytest.param(POWER_LAW_SIZES[2], marks=pytest.mark.long)],
    ids=lambda size: f"{size[0]}_items" if size else "tmall",
)
def test_propagate_time_against_bandwidth_limit(compare, load_dataset, limits_library, size):
    data = generate_power_law_data(*size) if size else load_dataset("tmall").train
    graph = BipartiteGraph(data["view"])
    embeddings = torch.rand(data.num_users, 64), torch.rand(data.num_items, 64)
    expected = propagate(graph, *(emb[:, :1] for emb in embeddings), backend="reference")
    assert_close([emb[:, :1] for emb in propagate(graph, *embeddings)], expected)
    compare(
        f"propagate on {graph.extra_repr()}, 3 layers, against the bandwidth",
        lambda: propagate(graph, *embeddings),
        {"sequential read of the same byte count": make_table_reader(limits_library, graph, 3)},
        rounds=4,
    )


def test_cascade_time_against_hardware_limit(compare, load_dataset, limits_library):
    model = CascadeGCN(load_dataset("tmall").train, dim=64, layers=(2, 4, 3))
    table_readers = [
        make_table_reader(limits_library, graph, 2 * layer_count)
        for graph, layer_count in zip(model.graphs, model.layers, strict=True)
    ]
    # Two transforms, each with one product forward and two backward.
    multiply_add_count = ctypes.c_int64(6 * (model.num_users + model.num_items) * model.dim**2)

    def run_limit():
        for read_table in table_readers:
            read_table()
        limits_library.multiply_add(multiply_add_count, torch.get_num_threads())

    step, baseline = make_step(model, model), make_baseline_step(model, "embedding_bag")
    assert_close(step(), baseline())
    compare(
        "CascadeGCN (2, 4, 3) on tmall, against the hardware's limit",
        step,
        {"sequential reads, then peak-rate products": run_limit, "embedding_bag": baseline},
    )
