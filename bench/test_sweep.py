"""Each op against its baseline on untuned shapes. Each case is one change to `BASE_CASE`."""

import functools

import pytest
import torch

from bench import softmax_baselines, torch_ops
from bench.timing import select_fastest
from bench.utils import assert_close, compile_function, make_forward_backward, make_layer_step
from fastmb import BipartiteGraph, Pairs, chcf_loss, propagate, rank_of, top_k
from tests import graph_reference
from tests.ops.graph_inputs import attend

pytestmark = pytest.mark.long
TIMING_OPTIONS = {"rounds": 3, "seconds_per_round": 0.1}
BASE_CASE = {
    "num_users": 300,
    "num_items": 20_000,
    "dim": 50,
    "dtype": torch.float32,
    "num_threads": None,
}
DIM_CHANGES = [{}, *({"dim": dim} for dim in (16, 128, 256))]
COMMON_CHANGES = [
    *DIM_CHANGES,
    {"dtype": torch.bfloat16},
    {"num_threads": 1},
]
SIZE_CHANGES = [
    {"num_users": 1},
    {"num_users": 16},
    {"num_users": 4096},
    {"num_items": 1000},
    {"num_items": 10**6, "num_users": 64},
]


def format_change(change):
    return (
        ", ".join(f"{name} {value}" for name, value in change.items()).replace("torch.", "")
        or "base case"
    )


@pytest.fixture
def case(change, device):
    if device.type != "cpu" and "num_threads" in change:
        pytest.skip("num_threads varies only on a CPU")
    num_threads = torch.get_num_threads()
    torch.set_num_threads(change.get("num_threads") or num_threads)
    yield BASE_CASE | change
    torch.set_num_threads(num_threads)


def make_random_inputs(case, device, num_behaviors):
    num_users, num_items, dim = case["num_users"], case["num_items"], case["dim"]
    edges = [
        (torch.arange(num_users).repeat(10), torch.randint(num_items, (10 * num_users,)))
        for _ in range(num_behaviors)
    ]
    pairs = Pairs.from_edges(edges, num_users=num_users, num_items=num_items).to(device)
    embeddings = (
        torch.nn.functional.normalize(torch.randn(num_users, dim)),
        torch.randn(num_items, dim),
    )
    return [tensor.to(device, case["dtype"]) for tensor in embeddings], pairs


def make_random_graph(case, device):
    num_items = case["num_items"]
    edges = (torch.rand(2, 10 * num_items).double() ** case.get("skew", 1) * num_items).long()
    return BipartiteGraph(
        torch.randperm(num_items)[edges], num_users=num_items, num_items=num_items
    ).to(device)


LOSS_CHANGES = [
    *COMMON_CHANGES,
    *SIZE_CHANGES,
    {"num_behaviors": 1},
    {"num_behaviors": 5},
    *({"active_fraction": active_fraction} for active_fraction in (0, 0.5, 1)),
    {"penalty": "linear"},
    {"penalty": "exp"},
]


@pytest.mark.parametrize("change", LOSS_CHANGES, ids=format_change)
def test_chcf_loss_shape_sweep_time(compare, device, case, change):
    num_behaviors, active_fraction = case.get("num_behaviors", 2), case.get("active_fraction", 0.1)
    embeddings, pairs = make_random_inputs(case, device, num_behaviors)
    # Scores are N(0, 1), so this bound puts `active_fraction` of them above the hinge threshold.
    bound = 2 * torch.special.ndtri(torch.tensor(1.0 - active_fraction)).clamp(-5, 5).item() + 1e-3
    bounds = [
        torch.full((len(tensor), num_behaviors), value, device=device)
        for tensor, value in zip(embeddings, (1.0, bound), strict=True)
    ]
    tensors = [tensor.requires_grad_() for tensor in (*embeddings, *bounds)]
    options = {
        "alpha": 0.5,
        "negative_weight": 0.1,
        "behavior_weights": [1 / num_behaviors] * num_behaviors,
    }
    options |= {"clamp_scores": True, "penalty": case.get("penalty", "square")}
    chunk_size = max(256, 2**20 // case["num_users"]) if device.type == "cpu" else None
    compute_loss = functools.partial(
        torch_ops.compute_chunked_loss, tensors, torch_ops.get_observed_indices(pairs), options
    )
    baseline = make_forward_backward(
        functools.partial(
            compute_loss, compile_function(torch_ops.compute_negative_loss), chunk_size
        ),
        tensors,
    )
    function = make_forward_backward(lambda: chcf_loss(*tensors, pairs, **options), tensors)
    assert_close(function(), baseline(), 2e-2)
    compare(
        f"Sweep, chcf_loss: {format_change(change)}",
        function,
        {"torch.compile over item chunks": baseline},
        **TIMING_OPTIONS,
    )


@pytest.mark.parametrize("change", [*COMMON_CHANGES, *SIZE_CHANGES, {"k": 1000}], ids=format_change)
def test_top_k_shape_sweep_time(compare, device, case, change):
    (user_emb, item_emb), pairs = make_random_inputs(case, device, 1)
    k = case.get("k", 20)
    variants = {
        chunk_size: torch_ops.make_top_k(user_emb, item_emb, k, pairs, chunk_size)
        for chunk_size in (16, 64, 256)
    }
    function = functools.partial(top_k, user_emb, item_emb, k, exclude=pairs)
    baseline = select_fastest(variants, device)[1]
    assert_close(function()[:1], [baseline()[0].float()], 1e-2)
    compare(
        f"Sweep, top_k: {format_change(change)}",
        function,
        {"GEMM and topk": baseline},
        **TIMING_OPTIONS,
    )


@pytest.mark.parametrize(
    "change",
    [*COMMON_CHANGES, {"num_items": 1000}, {"num_items": 10**6}, {"skew": 6}],
    ids=format_change,
)
def test_propagate_shape_sweep_time(compare, device, case, change):
    num_items = case["num_items"]
    graph = make_random_graph(case, device)
    embeddings = torch.randn(2 * num_items, case["dim"]).to(device, case["dtype"])
    layer = torch_ops.make_propagation_layer(graph, "embedding_bag", dtype=case["dtype"])

    def run_baseline():
        total = layer(embeddings).add_(embeddings)
        return layer(layer(total).add_(embeddings)).add_(embeddings).div_(4).split(num_items)

    function = functools.partial(propagate, graph, *embeddings.split(num_items))
    assert_close(function(), [tensor.float() for tensor in run_baseline()], 2e-2)
    compare(
        f"Sweep, propagate: {format_change(change)}",
        function,
        {"embedding_bag": run_baseline},
        **TIMING_OPTIONS,
    )


@pytest.mark.parametrize("change", [*DIM_CHANGES, *SIZE_CHANGES], ids=format_change)
def test_rank_of_shape_sweep_time(compare, device, case, change):
    (user_emb, item_emb), pairs = make_random_inputs(case, device, 1)
    targets = top_k(user_emb, item_emb, 100, exclude=pairs)[1][:, -1]
    variants = {
        chunk_size: torch_ops.make_rank_of(user_emb, item_emb, targets, pairs, chunk_size)
        for chunk_size in (16, 64, 256)
    }
    function = functools.partial(rank_of, user_emb, item_emb, targets, exclude=pairs)
    baseline = select_fastest(variants, device)[1]
    assert_close([function()], [baseline().float()], 1e-2)
    title = f"Sweep, rank_of: {format_change(change)}"
    compare(title, function, {"GEMM and count": baseline}, **TIMING_OPTIONS)


@pytest.mark.parametrize("change", [*DIM_CHANGES, *SIZE_CHANGES], ids=format_change)
def test_softmax_loss_shape_sweep_time(compare, device, case, change):
    tensors = [
        torch.nn.functional.normalize(emb).requires_grad_()
        for emb in make_random_inputs(case, device, 1)[0]
    ]
    targets = torch.randint(case["num_items"], (case["num_users"],), device=device)
    functions = softmax_baselines.build_loss_functions(tensors, targets)
    compare(f"Sweep, softmax_loss: {format_change(change)}", *functions, **TIMING_OPTIONS)


@pytest.mark.parametrize(
    "change", [*DIM_CHANGES, {"num_items": 1000}, {"skew": 6}], ids=format_change
)
def test_attention_layer_shape_sweep_time(compare, device, case, change):
    graph = make_random_graph(case, device)
    tables = torch.randn(3, 2 * case["num_items"], case["dim"], device=device)
    function = make_layer_step(functools.partial(attend, graph), *tables)
    compiled_attend = compile_function(graph_reference.attend)
    baseline = make_layer_step(functools.partial(compiled_attend, graph.edge_index), *tables)
    assert_close(function(), baseline())
    title = f"Sweep, attention layer: {format_change(change)}"
    compare(title, function, {"gather and scatter, torch.compile": baseline}, **TIMING_OPTIONS)
