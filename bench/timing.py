"""Interleaved timing of fastmb and its baselines, so that clock drift cancels in their ratio."""

import ctypes
import functools
import gc
import itertools
import platform
import re
import sys
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

from fastmb import diagnostics

FASTMB_LABEL = "fastmb"
MAX_CALLS_PER_ROUND = 2000


class ManualTimer:
    """A pytest-benchmark timer that advances only by durations that were already measured.

    pytest-benchmark's own loop can neither interleave baselines nor read CUDA events.
    """

    def __init__(self):
        self.elapsed_seconds = 0.0

    def get_time(self):
        return self.elapsed_seconds

    def advance(self, seconds):
        self.elapsed_seconds += seconds


class Comparison:
    """One test's comparison. The `benchmark` fixture receives the times of fastmb's call alone.

    `timer` is the fixture's `ManualTimer`. With `compile_only`, functions run to fill the
    compilers' caches, nothing is timed, and the returned rows are empty.
    """

    def __init__(self, benchmark, timer, device, compile_only=False):
        self.benchmark, self.timer = benchmark, timer
        self.device, self.compile_only = device, compile_only

    def __call__(
        self,
        title,
        function,
        baselines,
        *,
        rounds=7,
        seconds_per_round=0.25,
        measure_memory=False,
        time_scales=None,
    ):
        """Time `function` and `baselines` (label → function) in wall time, and return the rows.

        In each round, each runs for about `seconds_per_round`, after one warm-up call.
        `time_scales` (label → factor) scales baselines that do a known fraction of the work.
        """
        functions, time_scales = {FASTMB_LABEL: function} | baselines, time_scales or {}
        estimates = {label: time_call(call, self.device) for label, call in functions.items()}
        if self.compile_only:
            return {}
        times = {label: [] for label in functions}
        for _ in range(rounds):
            for label, call in functions.items():
                if estimates[label] < seconds_per_round:
                    # Refill the CPU caches that the other implementations evicted.
                    estimates[label] = time_call(call, self.device)
                call_count = int(seconds_per_round / estimates[label])
                times[label] += [
                    time_call(call, self.device) * time_scales.get(label, 1)
                    for _ in range(max(1, min(call_count, MAX_CALLS_PER_ROUND)))
                ]
        peak_bytes = {
            label: measure_peak_memory(call, self.device)
            for label, call in functions.items()
            if measure_memory
        }
        return self.record_times(title, times, peak_bytes)

    def time_replayed(self, title, function, baselines, rounds=7):
        """Time each function as a replayed CUDA graph, without host time. Return the rows."""
        functions = {FASTMB_LABEL: function} | baselines
        graphs = {label: capture_graph(call) for label, call in functions.items()}
        if self.compile_only:
            return {}
        times = {label: [] for label in graphs}
        for _ in range(rounds):
            for label, graph in graphs.items():
                times[label].append(time_replays(graph))
        return self.record_times(title, times)

    def record_times(self, title, times, peak_bytes=None):
        """Record `times` (label → seconds per call), whose first entry is fastmb's.

        Return the rows: label → {"quartiles": 3 times in seconds, "peak_bytes": int or None}.
        """
        fastmb_times = next(iter(times.values()))
        samples = itertools.cycle(fastmb_times)  # --benchmark-cprofile makes extra calls
        self.benchmark.pedantic(lambda: self.timer.advance(next(samples)), rounds=len(fastmb_times))
        rows = {
            label: {
                "quartiles": np.quantile(seconds, [0.25, 0.5, 0.75]).tolist(),
                "peak_bytes": (peak_bytes or {}).get(label),
            }
            for label, seconds in times.items()
        }
        self.benchmark.extra_info["comparison"] = {"title": title, "rows": rows}
        return rows


def time_call(function, device):
    """Return the wall seconds of one call, including the work that it queues on `device`."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time


def select_fastest(variants, device):
    """Return the label and function of the fastest of `variants` (label → function)."""
    times = dict.fromkeys(variants, float("inf"))
    for _ in range(4):  # interleaved, so that a slow period affects every variant
        for label, function in variants.items():
            times[label] = min(times[label], *(time_call(function, device) for _ in range(2)))
    return (label := min(times, key=times.get)), variants[label]


def measure_peak_memory(function, device):
    """Return the bytes by which one call raises allocated GPU memory or the resident set size."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - initial_bytes
    if sys.platform != "linux":
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_bytes = read_process_memory("VmRSS")
    function()
    return read_process_memory("VmHWM") - initial_bytes


def read_process_memory(field):
    """Return `field` of /proc/self/status in bytes."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def capture_graph(function):
    """Capture `function` as a CUDA graph. Autograd requires a warm-up on the capture stream."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph


def time_replays(graph, replay_count=20):
    """Return the mean device seconds per replay of `graph`, after one warm-up replay."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(replay_count):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / replay_count


@functools.cache
def _get_processor_name():
    from cpuinfo import get_cpu_info

    return get_cpu_info().get("brand_raw")


def describe_environment(config):
    """Return lines that name the hardware, the package versions and the data source."""
    device, data_directory = config.getoption("--device"), config.getoption("--data")
    processor, num_threads = _get_processor_name(), torch.get_num_threads()
    hardware = f"{processor}, {diagnostics.get_instruction_set()}, {num_threads} threads"
    if device != "cpu":
        hardware = f"{torch.cuda.get_device_name(device)}; {hardware}"
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    names = ("fastmb", "torch", "triton", "duckdb", "torch-geometric", "implicit", "faiss-cpu")
    versions = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
    data_source = (
        "the published datasets"
        if data_directory
        else "GENERATED, with the shapes of the published datasets; see --data"
    )
    return [
        f"Hardware: {hardware}",
        f"Python {platform.python_version()}, {versions}",
        f"Data: {data_source}",
    ]


def format_results(comparisons):
    """Yield the lines of a table of `comparisons`, each a dict with "title" and "rows"."""
    yield f"{'':52}{'median':>11}{'spread':>8}{'÷ fastmb':>10}{'peak MB':>9}"
    for comparison in comparisons:
        yield comparison["title"]
        fastmb_median = next(iter(comparison["rows"].values()))["quartiles"][1]
        for label, row in comparison["rows"].items():
            lower_quartile, median, upper_quartile = row["quartiles"]
            unit, factor = (
                ("s", 1) if median >= 1 else ("ms", 1e3) if median >= 1e-3 else ("µs", 1e6)
            )
            peak_mb = "" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:,.0f}"
            spread = (upper_quartile - lower_quartile) / median
            ratios = f"{spread:8.0%}{median / fastmb_median:9.2f}×"
            yield f"  {label:50}{median * factor:8.1f} {unit:2}{ratios}{peak_mb:>9}"
