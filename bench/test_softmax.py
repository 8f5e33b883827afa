"""`softmax_loss` and a training step of the contrastive example, forward and backward, on Tmall."""

import functools

import pytest
import torch
import torch.nn.functional as F

from bench import softmax_baselines
from bench.modes import GPU_MODES, compare_in_mode
from bench.utils import assert_close
from examples import contrastive_lightgcn as example
from fastmb import BipartiteGraph
from tests.contrastive_twin import make_twin_loss

BATCH_SIZE = 2048


@pytest.fixture(scope="module")
def training_inputs(load_dataset, device):
    """Trained user and item vectors, the (2, E) purchases, and a (3, B) batch of BPR triples."""
    dataset, generator = load_dataset("tmall"), torch.Generator().manual_seed(0)
    ranker = dataset.recommender.fitted.ranker
    purchases = dataset.train[dataset.train.behaviors[-1]]
    edges = torch.stack([torch.tensor(indices).long() for indices in purchases.nonzero()])
    pairs = edges[:, torch.randperm(edges.shape[1], generator=generator)[:BATCH_SIZE]]
    negatives = torch.randint(purchases.shape[1], (1, BATCH_SIZE), generator=generator)
    tables = [ranker.user_vectors.detach(), ranker.item_vectors.detach()]
    return tables, edges.to(device), torch.cat([pairs, negatives]).to(device)


@pytest.fixture(scope="module")
def loss_case(training_inputs):
    """The title, fastmb's function and the baselines, each at its fastest chunk size."""
    (user_vectors, item_vectors), _, (users, targets, _) = training_inputs
    tensors = [F.normalize(table).requires_grad_() for table in (user_vectors[users], item_vectors)]

    function, baselines = softmax_baselines.build_loss_functions(tensors, targets)
    num_keys, dim = item_vectors.shape
    return f"softmax_loss, tmall: {BATCH_SIZE} × {num_keys}, d = {dim}", function, baselines


def test_softmax_loss_cpu_time_and_memory(compare, device, request):
    if device.type != "cpu":
        pytest.skip("CPU only")
    compare(*request.getfixturevalue("loss_case"), measure_memory=True)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", GPU_MODES)
def test_softmax_loss_gpu_time_and_memory(compare, loss_case, mode):
    compare_in_mode(compare, mode, *loss_case)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_contrastive_example_step_time(compare, training_inputs, device):
    trained_tables, edges, batch = training_inputs
    num_users, num_items = map(len, trained_tables)
    graph = BipartiteGraph(edges.cpu(), num_users=num_users, num_items=num_items).to(device)
    tables = [table.clone().requires_grad_() for table in trained_tables]
    edge_masks = example.sample_edge_masks(graph, device)
    # A learning rate of 0 does all of a step's work and keeps the inputs equal.
    optimizer = torch.optim.Adam(tables, lr=0, fused=True)

    def make_step(compute_loss):
        def run_step():
            optimizer.zero_grad()
            loss = compute_loss(tables, batch, edge_masks)
            loss.backward()
            optimizer.step()
            return [loss.detach(), *(table.grad for table in tables)]

        return run_step

    function = make_step(functools.partial(example.compute_loss, graph))
    baseline = make_step(make_twin_loss(edges, num_users, num_items))
    assert_close(function(), baseline())
    compare(
        f"Contrastive LightGCN step, tmall's purchases: {BATCH_SIZE} triples",
        function,
        {"plain-PyTorch twin": baseline},
        rounds=5,
        measure_memory=True,
    )
