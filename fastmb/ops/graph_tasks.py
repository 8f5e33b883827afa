"""Divides a graph's rows into the CUDA kernels' tasks; see csrc/cuda/tasks.cuh."""

from typing import NamedTuple

import numpy as np

TASK_DTYPE = np.dtype(
    [
        ("begin", np.int64),
        ("row", np.int32),
        ("length", np.uint16),
        ("log2_segment_count", np.uint8),
        ("is_item", np.bool_),
    ]
)
# A row that spans blocks costs a second launch, so its segments may first grow to this length.
MAX_SEGMENT_LENGTH = 256


class TaskSettings(NamedTuple):
    """The launch settings that bench/test_propagate_settings.py sweeps."""

    tasks_per_block: int  # a power of two from 4 to 128; a task has 8 threads
    segment_length: int  # rows with more entries are split; at most MAX_SEGMENT_LENGTH


def choose_task_settings(num_entries: int) -> TaskSettings:
    return TaskSettings(128, 64) if num_entries >= 2**20 else TaskSettings(32, 32)


def build_tasks(indptr: np.ndarray, num_users: int) -> tuple[np.ndarray, np.ndarray]:
    """The `tasks` and `long_blocks` of `GraphArrays`, for a CSR whose first rows are the users'."""
    degrees = np.diff(indptr)
    tasks_per_block, segment_length = choose_task_settings(int(indptr[-1]))
    log2_counts = np.maximum(
        np.minimum(_ceil_log2(degrees / segment_length), _ceil_log2(tasks_per_block)),
        _ceil_log2(degrees / MAX_SEGMENT_LENGTH),
    )
    # Tasks of one side read one table, and tasks of one length finish together.
    is_item = np.arange(len(degrees)) >= num_users
    rows = np.lexsort((-degrees, is_item, -_ceil_log2(degrees), -log2_counts))
    counts = 1 << log2_counts[rows]
    task_rows, task_counts = np.repeat(rows, counts), np.repeat(counts, counts)
    segments = np.arange(len(task_rows)) % task_counts
    begin, end = (
        degrees[task_rows] * segment // task_counts for segment in (segments, segments + 1)
    )

    padded_tasks = np.zeros(len(task_rows) + -len(task_rows) % tasks_per_block, TASK_DTYPE)
    padded_tasks["row"] = -1
    tasks = padded_tasks[: len(task_rows)]
    tasks["begin"] = indptr[task_rows] + begin
    tasks["row"] = task_rows - num_users * is_item[task_rows]
    tasks["length"] = end - begin
    tasks["log2_segment_count"] = log2_counts[task_rows]
    tasks["is_item"] = is_item[task_rows]

    first_tasks = slice(0, counts[counts > tasks_per_block].sum(), tasks_per_block)
    long_blocks = (segments[first_tasks] == 0) * task_counts[first_tasks] // tasks_per_block
    return padded_tasks.view(np.int64).reshape(-1, tasks_per_block, 2), long_blocks.astype(np.int32)


def _ceil_log2(values: np.ndarray | int) -> np.ndarray:
    """The smallest n ≥ 0 with 2ⁿ ≥ value."""
    return np.ceil(np.log2(np.maximum(values, 1))).astype(np.int64)
