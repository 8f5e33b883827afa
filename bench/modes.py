"""Runs a comparison eagerly or, on a GPU, as replayed CUDA graphs."""

import pytest

FASTEST_METHODS = ("embedding_bag", "CSR, symmetric backward")  # a CUDA graph can capture these
MODES = ["eager", pytest.param("replayed", marks=pytest.mark.gpu)]
GPU_MODES = ["replayed", "eager"]


def compare_in_mode(compare, mode, title, function, baselines):
    title = f"{title}: {mode}"
    if mode == "replayed":
        compare.time_replayed(title, function, baselines, rounds=3)
    else:
        compare(title, function, baselines, rounds=5, seconds_per_round=0.02, measure_memory=True)


def compare_steps(compare, mode, title, step, baselines, uncapturable_baselines=None):
    all_baselines = baselines | (uncapturable_baselines or {})
    if mode == "replayed":
        compare.time_replayed(f"{title}, replayed", step, baselines)
    elif compare.device.type == "cuda":
        compare(title, step, all_baselines, rounds=5, seconds_per_round=0.05, measure_memory=True)
    else:
        compare(title, step, all_baselines, rounds=4, measure_memory=True)
