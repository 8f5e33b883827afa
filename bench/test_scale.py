"""Two ranks against one, and large generated catalogues against the cost model."""

import functools
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from bench.timing import FASTMB_LABEL, measure_peak_memory, time_call
from bench.utils import POWER_LAW_SIZES, generate_power_law_data
from fastmb import BipartiteGraph, Settings, propagate
from fastmb.inference.candidates import Eligibility, UserBatch
from fastmb.inference.catalog import Catalog
from fastmb.inference.history import History
from fastmb.inference.live_ranker import LiveRanker
from fastmb.inference.second_stage import SecondStage
from fastmb.models.registry import build_model
from fastmb.training import cost

STEPS_PER_EPOCH = 10


@pytest.mark.long
def test_epoch_two_ranks_time(compare, load_dataset, request):
    load_dataset("taobao").recommender  # noqa: B018 (fills the cache that the ranks read)
    configurations = {
        "two ranks, one thread each": (2, 1),
        "one rank, one thread": (1, 1),
        "one rank, two threads": (1, 2),  # the speed-up that a second core can give
    }
    times, losses = {label: [] for label in configurations}, []
    for _ in range(2):
        for label, (world_size, num_threads) in configurations.items():
            command = [sys.executable, "-m", "torch.distributed.run"]
            command += [f"--nproc-per-node={world_size}", "--master-addr=127.0.0.1"]
            command += ["-m", "bench.distributed_worker", request.config.getoption("--data") or ""]
            environment = os.environ | {"OMP_NUM_THREADS": str(num_threads)}
            result = json.loads(subprocess.check_output(command, env=environment))
            times[label] += result["seconds"]
            losses.append(result["loss"])
    assert losses == pytest.approx([losses[0]] * len(losses), rel=1e-3)
    compare.record_times("gmf-chcf epoch, taobao, gloo", times)


@pytest.fixture(
    scope="module",
    params=[*POWER_LAW_SIZES[:2], pytest.param(POWER_LAW_SIZES[2], marks=pytest.mark.long)],
    ids=lambda size: f"{size[0]}_items",
)
def scale_case(request, device):
    """A label, the data, a model after two partial epochs, and the peak bytes of its training."""
    data, state = generate_power_law_data(*request.param), {}

    def train_model():
        state["model"] = model = build_model(Settings(), data, device)
        model.users = model.users[: STEPS_PER_EPOCH * model.batch_size]
        state["losses"] = [model.train_epoch(epoch) for epoch in (1, 2)]

    peak_bytes = measure_peak_memory(train_model, device)
    assert state["losses"][1] < state["losses"][0]
    return "{:,} items, {:,} pairs".format(*request.param), data, state["model"], peak_bytes


def test_step_large_catalog_time(compare, record_note, device, scale_case):
    label, data, model, peak_bytes = scale_case
    step_times = [
        time_call(lambda epoch=epoch: model.train_epoch(epoch), device) / STEPS_PER_EPOCH
        for epoch in (3, 4, 5)
    ]
    compare.record_times(f"gmf-chcf step of 1,024 users, {label}", {FASTMB_LABEL: step_times})

    state_bytes = sum(t.nbytes for t in (*model.parameters(), *model.optimizer.state.values()))
    data_bytes = sum(array.nbytes for array in data.pairs.arrays)
    step_seconds = np.median(step_times)
    epoch_seconds = step_seconds * data.num_users / 1024
    estimate_ratio = cost.estimate_epoch_seconds(Settings(), data, device) / epoch_seconds
    record_note(
        f"gmf-chcf step, {label}: {step_seconds / data.num_items * 1e6:.2f} s per million items, "
        f"memory {(peak_bytes + data_bytes) / (state_bytes + data_bytes):.2f}× state and data, "
        f"cost estimate {estimate_ratio:.2f}× the measured time"
    )


def test_propagate_large_catalog_time(compare, record_note, device, scale_case):
    label, data, model, _ = scale_case
    graph = BipartiteGraph(data["view"]).to(device)
    embeddings = [tensor.detach() for tensor in model.encoder()]
    times = [time_call(lambda: propagate(graph, *embeddings, layers=3), device) for _ in range(4)]
    compare.record_times(f"propagate, 3 layers, {label}", {FASTMB_LABEL: times[1:]})
    seconds_per_edge = np.median(times[1:]) / 3 / graph.num_edges
    record_note(f"propagate, {label}: {seconds_per_edge * 1e9:.1f} ms per million edges and layer")


def test_second_stage_large_catalog_time(compare, record_note, scale_case):
    label, data, model, _ = scale_case
    with torch.no_grad():
        user_vectors, item_vectors = model.vectors()
    catalog, users = Catalog(item_vectors, History.from_interactions(data)), np.arange(1000)
    start_time = time.perf_counter()
    peak_bytes = measure_peak_memory(lambda: catalog.get_neighbors("all"), torch.device("cpu"))
    neighbor_seconds = time.perf_counter() - start_time
    ranker = LiveRanker(item_vectors, catalog, SecondStage("cart rule", "item neighbors"))
    batch = UserBatch(catalog.history.select_users(users), user_vectors[users])
    rank_users = functools.partial(ranker.top_k, batch, 10, Eligibility("touched"))
    assert (rank_users()[1] >= 0).all()
    times = [time_call(rank_users, item_vectors.device) for _ in range(3)]
    compare.record_times(f"both stages for 1,000 users, {label}", {FASTMB_LABEL: times})
    record_note(
        f"item_neighbors, {label}: {neighbor_seconds:.1f} s and {peak_bytes / 1e6:,.0f} MB; "
        f"{neighbor_seconds / data.num_items * 1e6:.0f} µs and "
        f"{peak_bytes / data.num_items:,.0f} bytes per item"
    )
