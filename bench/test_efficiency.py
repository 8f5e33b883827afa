"""The CHCF paper's efficiency table, and the time that each method takes to reach an accuracy."""

import functools
import itertools
import math
import time

import pytest
import torch

from bench import baselines, torch_ops
from bench.datasets import NAMES
from bench.timing import FASTMB_LABEL
from bench.utils import disable_cuda_graph
from fastmb import CascadeGCN, Settings
from fastmb.data import synthetic
from fastmb.data.holdout import split_holdout
from fastmb.data.ids import IdIndex
from fastmb.evaluation.metrics import (
    compute_dot_product_ranks,
    compute_user_metrics,
    index_held_out_pairs,
)
from fastmb.models.registry import build_model

MIN_PARTIAL_EPOCH_SECONDS = 0.3
WARMUP_EPOCHS = 10
PAPER_EPOCHS = 200


def build_fastmb_model(name, data, device):
    return build_model(Settings(model=name, history=False), data, device)


def patch_with_eager_ops(model):
    """Replace the kernels of `model` with eager PyTorch: dense scores and `torch.sparse.mm`."""
    disable_cuda_graph(model)
    if isinstance(model.encoder, CascadeGCN):
        graphs = model.encoder.graphs
        layers = [torch_ops.make_propagation_layer(graph, "torch.sparse.mm") for graph in graphs]
        model.encoder.forward = functools.partial(torch_ops.run_cascade, model.encoder, layers)
    if hasattr(model, "criterion"):
        model.criterion.forward = functools.partial(torch_ops.compute_dense_loss, model.criterion)
    return model


def make_partial_epoch(model):
    """Return a function that runs part of an epoch, and the factor that scales it to a full one."""
    all_users = model.users[torch.randperm(len(model.users))]
    model.users, start_time = all_users[: model.batch_size], time.perf_counter()
    model.train_epoch(1)
    step_count = math.ceil(MIN_PARTIAL_EPOCH_SECONDS / (time.perf_counter() - start_time))
    model.users = all_users[: step_count * model.batch_size]
    return functools.partial(model.train_epoch, 1), len(all_users) / len(model.users)


@pytest.mark.parametrize("name", ["beibei", pytest.param("taobao", marks=pytest.mark.long)])
def test_epoch_all_models_time(compare, record_note, load_dataset, device, name):
    data, functions, time_scales = load_dataset(name).train, {}, {}
    for model_name in ("gmf-chcf", "mf-chcf", "lightgcn-chcf", "mb-cgcn"):
        model = build_fastmb_model(model_name, data, device)
        eager_model = patch_with_eager_ops(build_fastmb_model(model_name, data, device))
        # The loss gets faster during training, so these early epochs are among the slowest.
        for epoch in range(1, 2 if model_name == "mb-cgcn" else WARMUP_EPOCHS + 1):
            model.train_epoch(epoch)
        eager_model.load_state_dict(model.state_dict())
        eager_model.generator.set_state(model.generator.get_state())
        actual, expected = (m.loss(m.users[:256]).item() for m in (model, eager_model))
        assert actual == pytest.approx(expected, rel=1e-3)
        functions[model_name] = functools.partial(model.train_epoch, WARMUP_EPOCHS)
        label = f"{model_name}, plain PyTorch"
        functions[label], time_scales[label] = make_partial_epoch(eager_model)
    functions["EHCF"] = functools.partial(baselines.EHCF(data, device).train_epoch, 1)
    for model_class in (baselines.GHCF, baselines.NMTR):
        label = model_class.__name__
        functions[label], time_scales[label] = make_partial_epoch(model_class(data, device))
    rows = compare(
        f"An epoch on {name}; fastmb is gmf-chcf",
        functions.pop("gmf-chcf"),
        functions,
        rounds=3,
        time_scales=time_scales,
        measure_memory=device.type == "cpu",  # the allocator's peak omits a CUDA graph's memory
    )
    for label, row in rows.items():
        total_seconds = PAPER_EPOCHS * row["quartiles"][1]
        record_note(f"{PAPER_EPOCHS} epochs on {name}, scaled: {label} {total_seconds:,.1f} s")


def make_validation_split(data, device):
    """Return the training data, the held-out pairs, and the training purchases."""
    train, validation = split_holdout(data, "random", seed=1)
    pairs, id_indices = train.pairs.to(device), (IdIndex(train.user_ids), IdIndex(train.item_ids))
    return train, index_held_out_pairs(validation, *id_indices, pairs), pairs.only(-1)


@pytest.mark.parametrize(
    ("model_class", "epochs"), [(baselines.EHCF, 20), (baselines.GHCF, 60), (baselines.NMTR, 150)]
)
def test_baseline_after_training_outperforms_popularity(benchmark, device, model_class, epochs):
    data = synthetic.shop(users=600, items=300, views=25_000)
    train, held_out, purchases = make_validation_split(data, device)
    model = model_class(train, device)
    benchmark.pedantic(lambda: [model.train_epoch(epoch + 1) for epoch in range(epochs)])
    if model_class is baselines.NMTR:
        users, items = (torch.arange(size, device=device) for size in train.pairs.shape)
        scores = model.compute_logits(users, items.expand(len(users), -1))[..., -1]
        model_vectors = scores, torch.eye(len(items), device=device)
    else:
        model_vectors = model.vectors()
    purchase_counts = torch.tensor(train["buy"].sum(0), device=device).T
    popularity_vectors = purchase_counts.new_ones(train.num_users, 1), purchase_counts
    model_hit_rate, popularity_hit_rate = (
        (compute_dot_product_ranks(*vectors, held_out, purchases) <= 10).float().mean()
        for vectors in (model_vectors, popularity_vectors)
    )
    assert model_hit_rate > 1.5 * popularity_hit_rate


def iter_als_epochs(train):
    """`iter_model_epochs` for `implicit`'s ALS. The confidence doubles with each funnel stage."""
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    matrix = sum(10 * 2**k * train[name] for k, name in enumerate(train.behaviors))
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(64, regularization=50, iterations=1, random_state=0)
        while True:
            model.fit(matrix, show_progress=False)
            yield lambda: map(torch.from_numpy, (model.user_factors, model.item_factors))


def iter_model_epochs(model):
    """Train one epoch per iteration, and yield a function that returns the vectors."""
    for epoch in itertools.count(1):
        model.train_epoch(epoch)
        yield model.vectors


def iter_fastmb_epochs(train, device, history):
    """`iter_model_epochs` for gmf-chcf. The first epoch includes building and initializing it."""
    model = build_model(Settings(history=history), train, device)
    model.run_pretraining()
    yield from iter_model_epochs(model)


def measure_learning_curve(
    epochs, held_out, purchases, max_epochs=60, max_epochs_without_improvement=10
):
    """Return (cumulative training seconds, validation NDCG@10) per epoch, with early stopping."""
    curve, training_seconds, best_index = [], 0.0, 0
    for index in range(max_epochs):
        start_time = time.perf_counter()
        get_vectors = next(epochs)
        training_seconds += time.perf_counter() - start_time
        ranks = compute_dot_product_ranks(*get_vectors(), held_out, purchases)
        ndcg = compute_user_metrics(ranks, held_out.user, 10)["ndcg"].mean().item()
        curve.append((training_seconds, ndcg))
        if ndcg > curve[best_index][1]:
            best_index = index
        if index - best_index >= max_epochs_without_improvement:
            break
    epochs.close()
    return curve


@pytest.fixture(
    scope="module",
    params=[NAMES[0], *(pytest.param(name, marks=pytest.mark.long) for name in NAMES[1:])],
)
def accuracy_case(request, load_dataset, device):
    """The dataset's name, its validation split, and the learning curves of gmf-chcf by label. Both
    rank by the vectors alone, with no second stage."""
    train, held_out, purchases = make_validation_split(load_dataset(request.param).train, device)
    next(iter_fastmb_epochs(train, device, history=True))  # warm-up
    curves = {
        label: measure_learning_curve(
            iter_fastmb_epochs(train, device, history), held_out, purchases
        )
        for label, history in ((FASTMB_LABEL, True), (f"{FASTMB_LABEL}, history=False", False))
    }
    return request.param, (train, held_out, purchases), curves


@pytest.mark.parametrize("label", ["EHCF", "implicit ALS"])
def test_training_time_to_baseline_accuracy(compare, benchmark, device, accuracy_case, label):
    name, (train, held_out, purchases), fastmb_curves = accuracy_case
    if label == "EHCF":
        baselines.EHCF(train, device).train_epoch(1)  # warm-up
        epochs = iter_model_epochs(baselines.EHCF(train, device))
    elif device.type == "cpu":
        pytest.importorskip("implicit", reason="needs implicit; `make bench-peers` installs it")
        epochs = iter_als_epochs(train)
    else:
        pytest.skip("implicit's ALS is compared only on a CPU")
    baseline_curve = measure_learning_curve(epochs, held_out, purchases)
    benchmark.extra_info["curves"] = {name: fastmb_curves | {label: baseline_curve}}

    baseline_seconds, target_ndcg = max(baseline_curve, key=lambda point: point[1])
    assert target_ndcg > 0.005
    times = {}
    for fastmb_label, curve in fastmb_curves.items():
        if times_at_target := [seconds for seconds, ndcg in curve if ndcg >= target_ndcg]:
            times[fastmb_label] = times_at_target[:1]
        else:
            times[f"{fastmb_label}, TARGET NOT REACHED (lower bound)"] = [curve[-1][0]]
    compare.record_times(
        f"gmf-chcf to {label}'s best validation NDCG@10 on {name}, {target_ndcg:.4f}",
        times | {label: [baseline_seconds]},
    )
