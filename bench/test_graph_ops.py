"""`spmm`, an attention layer and the graph examples' training steps, on Tmall at d = 64."""

import functools

import pytest
import torch

from bench import torch_ops
from bench.modes import FASTEST_METHODS, MODES, compare_steps
from bench.utils import assert_close, compile_function, make_layer_step
from examples import edge_attention, normalized_cascade
from fastmb import BipartiteGraph, spmm
from tests import graph_reference, graph_twins
from tests.ops.graph_inputs import attend

BATCH_SIZE = 1024


@pytest.fixture(scope="module")
def graphs(load_dataset, device):
    data = load_dataset("tmall").train
    return [BipartiteGraph(data[name]).to(device) for name in data.behaviors]


@pytest.fixture(scope="module")
def node_emb(load_dataset, device):
    """The trained layer-0 embeddings of the users, then of the items."""
    weights = load_dataset("tmall").recommender.fitted.weights
    tables = [weights[f"encoder.{side}_embedding.weight"] for side in ("user", "item")]
    return torch.cat(tables).to(device)


def make_training_step(model, compute_loss):
    """Return a function that takes an Adam step of size 0, and returns the gradients."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)

    def run_step():
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        return [parameter.grad for parameter in model.parameters()]

    return run_step


def check_baselines(step, baselines):
    for baseline in baselines.values():
        assert_close(step(), baseline(), 1e-4)


@pytest.fixture(scope="module")
def spmm_case(graphs, node_emb):
    step = make_layer_step(functools.partial(spmm, graphs[0]), node_emb)
    baselines, slow_baselines = (
        {
            method: make_layer_step(torch_ops.make_propagation_layer(graphs[0], method), node_emb)
            for method in methods
        }
        for methods in (FASTEST_METHODS, ["torch.sparse.mm"])
    )
    check_baselines(step, baselines | slow_baselines)
    return "spmm, tmall views", step, baselines, slow_baselines


@pytest.mark.parametrize("mode", MODES)
def test_spmm_time(compare, spmm_case, mode):
    compare_steps(compare, mode, *spmm_case)


@pytest.fixture(scope="module")
def attention_variants():
    return {
        "gather and scatter, torch.compile": compile_function(graph_reference.attend),
        "gather and scatter, eager": graph_reference.attend,
    }


@pytest.fixture(scope="module")
def attention_case(graphs, node_emb, attention_variants):
    tables, edge_index = (node_emb, node_emb.clone(), node_emb.clone()), graphs[0].edge_index
    step = make_layer_step(functools.partial(attend, graphs[0]), *tables)
    baselines = {
        label: make_layer_step(functools.partial(variant, edge_index), *tables)
        for label, variant in attention_variants.items()
    }
    check_baselines(step, baselines)
    return "An attention layer, tmall views", step, baselines


@pytest.mark.parametrize("mode", MODES)
def test_attention_layer_time(compare, attention_case, mode):
    compare_steps(compare, mode, *attention_case)


def test_normalized_cascade_step_time(compare, graphs, node_emb, device):
    model = normalized_cascade.NormalizedCascade(graphs).to(device)
    model.embedding.data.copy_(node_emb)
    batches = [normalized_cascade.sample_triples(graph, BATCH_SIZE) for graph in graphs]

    def make_step(forward):
        return make_training_step(
            model, lambda: normalized_cascade.compute_loss(forward(), batches)
        )

    step, baselines = make_step(model), {}
    for method in ("torch.sparse.mm", "embedding_bag"):
        layers = [torch_ops.make_propagation_layer(graph, method) for graph in graphs]
        forward = functools.partial(graph_twins.run_normalized_cascade, model, layers)
        baselines[f"twin on {method}"] = make_step(forward)
    check_baselines(step, baselines)
    compare("A step of examples/normalized_cascade.py, tmall", step, baselines, rounds=4)


def test_edge_attention_step_time(compare, graphs, node_emb, attention_variants, device):
    model, edge_index = edge_attention.EdgeAttention(graphs[0]).to(device), graphs[0].edge_index
    model.embedding.data.copy_(node_emb)
    batch = edge_attention.sample_batch(
        graphs[-1].get_edge_index(), graphs[-1].num_items, BATCH_SIZE
    )

    def make_step(forward):
        return make_training_step(model, lambda: edge_attention.compute_loss(*forward(), *batch))

    step = make_step(model)
    baselines = {
        f"twin on {label}": make_step(
            functools.partial(graph_twins.run_edge_attention, model, edge_index, variant)
        )
        for label, variant in attention_variants.items()
    }
    check_baselines(step, baselines)
    compare("A step of examples/edge_attention.py, tmall", step, baselines, rounds=2)
