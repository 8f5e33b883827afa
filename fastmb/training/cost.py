"""Estimates the time and memory of a fit. docs/performance.md compares them with measurements."""

import os
import time
from pathlib import Path

import torch

from fastmb.data.interactions import Interactions
from fastmb.errors import MemoryLimitError
from fastmb.inference.candidates import UNTOUCHED_CANDIDATE_COUNT
from fastmb.models.chcf import get_batch_size, get_epochs_with_history
from fastmb.models.registry import get_layer_counts
from fastmb.ops.chcf import chcf_loss
from fastmb.ops.neighbors import MAX_USER_ITEMS, NEIGHBOR_COUNT
from fastmb.ops.pairs import Pairs
from fastmb.settings import Settings

LONG_FIT_PAIRS = 10**9  # num_users × num_items from which a fit takes minutes on a CPU
TYPICAL_EPOCH_RANGE = (50, 200)  # per stage, with early stopping

# In units of the loss's cost per (user, item) pair:
EDGE_COST = 12  # one edge in one layer, forward and backward
ROW_COST = 60  # one optimizer step on one row
CANDIDATE_COST = 1000  # the walks, features and trees of one candidate


def estimate_memory_bytes(settings: Settings, data: Interactions, world_size: int = 1) -> int:
    """Estimate the peak memory of one rank: its training state and copies of the vectors."""
    num_users, num_items = data.num_users, data.num_items
    if layer_counts := get_layer_counts(settings, len(data.behaviors)):
        row_count, bytes_per_pair = (num_users + num_items) * (8 + 2 * len(layer_counts)), 90
    else:
        row_count, bytes_per_pair = 4 * num_users + 3 * num_items + 3 * num_items // world_size, 50
    num_pairs = len(data.pairs.indices)
    num_events = 0 if data.log is None else len(data.log.user)
    total_bytes = 4 * settings.dim * row_count + bytes_per_pair * num_pairs + 60 * num_events
    if settings.history:
        # The table of all behaviours dominates the others, which are at most as large.
        neighbor_count = min(NEIGHBOR_COUNT * num_items, _count_cooccurrences(data))
        total_bytes += 8 * (2 * neighbor_count + UNTOUCHED_CANDIDATE_COUNT * num_users + num_pairs)
    return total_bytes


def check_memory(
    settings: Settings, data: Interactions, device: torch.device, world_size: int
) -> None:
    """Raise `MemoryLimitError` if the estimated peak exceeds the total memory of `device`."""
    required_bytes = estimate_memory_bytes(settings, data, world_size)
    total_bytes = _get_total_memory(device)
    if required_bytes > total_bytes:
        raise MemoryLimitError(
            f"this fit needs about {required_bytes / 1e9:,.1f} GB, but device {device} has "
            f"{total_bytes / 1e9:,.1f} GB",
            "lower `dim`, or filter the data with `min_user_events`, `min_item_events` or `since`",
        )


def estimate_epoch_seconds(
    settings: Settings, data: Interactions, device: torch.device, world_size: int = 1
) -> float:
    """Estimate the duration of an epoch under the CHCF loss from a microbenchmark on `device`."""
    num_users, num_items = data.num_users, data.num_items
    num_steps = -(-num_users // get_batch_size(settings, num_users))
    total_cost = num_users * num_items / world_size
    if layer_counts := get_layer_counts(settings, len(data.behaviors)):
        num_graphs = len(layer_counts)
        edge_counts = (
            list(data.count_pairs().values()) if num_graphs > 1 else [len(data.pairs.indices)]
        )
        edges_per_step = sum(
            layer_count * edge_count
            for layer_count, edge_count in zip(layer_counts, edge_counts, strict=True)
        )
        rows_per_step = 3 * num_graphs * (num_users + num_items)
        total_cost += num_steps * (EDGE_COST * edges_per_step + ROW_COST * rows_per_step)
    else:
        total_cost += num_steps * ROW_COST * num_items / world_size
    return total_cost * _measure_seconds_per_pair(settings.dim, device)


def estimate_second_stage_seconds(
    settings: Settings, data: Interactions, world_size: int = 1
) -> float:
    """Estimate the time of one stage's neighbours and candidate scores, which take the CPU."""
    if not settings.history:
        return 0.0
    num_pairs, num_users = len(data.pairs.indices), data.num_users
    candidate_count = num_pairs + UNTOUCHED_CANDIDATE_COUNT * num_users
    user_cost = CANDIDATE_COST * candidate_count + num_users * data.num_items / 2
    total_cost = _count_cooccurrences(data) + user_cost / world_size
    return total_cost * _measure_seconds_per_pair(settings.dim, torch.device("cpu"))


def format_cost_estimate(
    settings: Settings, data: Interactions, device: torch.device, world_size: int, stage_count: int
) -> str:
    """Describe the time and memory of `stage_count` stages; return "" below `LONG_FIT_PAIRS`."""
    if data.num_users * data.num_items < LONG_FIT_PAIRS:
        return ""
    epoch_seconds = estimate_epoch_seconds(settings, data, device, world_size)
    epoch_range = TYPICAL_EPOCH_RANGE
    if settings.history and settings.model != "mb-cgcn":
        epoch_limit = get_epochs_with_history(len(get_layer_counts(settings, len(data.behaviors))))
        epoch_range = (epoch_limit, epoch_limit)
    stage_seconds = estimate_second_stage_seconds(settings, data, world_size)
    minimum, maximum = (
        _format_duration(
            stage_count * ((settings.epochs or epochs) * epoch_seconds + stage_seconds)
        )
        for epochs in epoch_range
    )
    total_duration = minimum if minimum == maximum else f"{minimum} to {maximum}"
    memory_gb = estimate_memory_bytes(settings, data, world_size) / 1e9
    return (
        f"Estimated cost: {_format_duration(epoch_seconds)} per epoch, {total_duration} in total, "
        f"{memory_gb:.1f} GB of memory."
    )


def _count_cooccurrences(data: Interactions) -> int:
    """Return the number of terms of the item neighbours' product."""
    degrees = data.pairs.indptr.diff()
    return int(degrees[degrees <= MAX_USER_ITEMS].square().sum())


def _format_duration(seconds: float) -> str:
    units = (("days", 86400), ("h", 3600), ("min", 60))
    unit_name, unit_seconds = next((unit for unit in units if seconds >= 2 * unit[1]), ("s", 1))
    return f"{seconds / unit_seconds:.{int(seconds < 2)}f} {unit_name}"


def _measure_seconds_per_pair(dim: int, device: torch.device) -> float:
    """Time `chcf_loss` on random embeddings for which 5% of the pairs violate their bound."""
    num_users, num_items = 1024, 2**13 if device.type == "cpu" else 2**17
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(row_count, dim, generator=generator, dtype=torch.float32) / dim**0.25
        for row_count in (num_users, num_items)
    ]
    inputs += [torch.ones(num_users, 2), torch.full((num_items, 2), 3.3)]
    user_emb, item_emb, user_bounds, item_bounds = (
        tensor.to(device, torch.float32).requires_grad_() for tensor in inputs
    )
    empty_edges = torch.zeros(2, 0, dtype=torch.int64)
    pairs = Pairs.from_edges([empty_edges] * 2, num_users=num_users, num_items=num_items).to(device)
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        with torch.enable_grad():
            chcf_loss(user_emb, item_emb, user_bounds, item_bounds, pairs).item()
        durations.append(time.perf_counter() - start_time)
    return min(durations) / (num_users * num_items)


def _get_total_memory(device: torch.device) -> int:
    """Return the bytes of memory of `device`; for a CPU, at most the cgroup's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    cgroup_path = Path("/sys/fs/cgroup/memory.max")
    limit = cgroup_path.read_text().strip() if cgroup_path.exists() else "max"
    return physical_bytes if limit == "max" else min(physical_bytes, int(limit))
