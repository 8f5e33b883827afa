"""Launches the CHCF loss: pack, mark, the main kernel and reduce, for each chunk of items.

Chunks bound the scratch memory whatever the size of the catalogue.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastmb.kernels.arguments import LossOperand, LossOptions, LossProblem, PairArrays
from fastmb.kernels.chcf_main import chcf_kernel
from fastmb.kernels.chcf_prepare import mark_kernel
from fastmb.kernels.chcf_reduce import reduce_kernel, scale_kernel
from fastmb.kernels.chcf_scores import chcf_scores_kernel
from fastmb.kernels.chcf_terms import get_derivative_scale
from fastmb.kernels.launch import ceil_div, get_device_properties
from fastmb.kernels.packing import (
    PackedLayout,
    Workspace,
    get_packed_layout,
    get_part_count,
    pack_tables,
)
from fastmb.kernels.plan import Buffer, LaunchPlan, cache_plans
from fastmb.kernels.tiles import TILE_ROWS

SCRATCH_BYTES = 2**25  # of a chunk's packed items and bitmap
MIN_CHUNK_ITEMS = 1024  # fewer would not repay a pass over the users' gradients
_TILE_ROWS = TILE_ROWS.value
REDUCE_BLOCK = 512


class LaunchConfig(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    max_registers: int
    programs_per_multiprocessor: float  # of each pass, if splitting can supply them


def get_launch_config(padded_dim: int, num_behaviors: int, compute_capability: int) -> LaunchConfig:
    """The main kernel's tiles. `padded_dim` is 0 if the scores are supplied."""
    if not padded_dim:
        return LaunchConfig(32, 64, 4, 2, 255, 4)
    # On sm_90, tensor cores read operands from shared memory, which frees registers.
    if padded_dim <= 64 and num_behaviors <= 3 and compute_capability == 90:
        return LaunchConfig(64, 64, 4, 2, 255, 1)
    if padded_dim <= 128 or compute_capability == 90:
        return LaunchConfig(64, 32, 4, 2, 255, 1)
    return LaunchConfig(32, 32, 4, 1, 255, 1)  # within 99 KB of shared memory


def chcf_loss(problem: LossProblem) -> None:
    """Fill the outputs of `problem`."""
    _run_loss(problem, None, None, get_part_count(problem.users.emb, problem.items.emb))


def chcf_loss_from_scores(scores: Tensor, grad_scores: Tensor | None, problem: LossProblem) -> None:
    """Fill `grad_scores` and the outputs of `problem`."""
    _run_loss(problem, scores, grad_scores, 0)


def scale_grads(grads: Sequence[Tensor], grad_output: Tensor, nan_flag: Tensor) -> None:
    """Multiply up to four `grads` in place by the sum of two scalars, unless that sum is 1."""
    _launch_scaling((grad_output, nan_flag, *grads))


@cache_plans
def _launch_scaling(plan: LaunchPlan, buffers: Sequence[Buffer]) -> None:
    grad_output, nan_flag, *grads = buffers
    program_count = 4 * get_device_properties(plan.device).multiprocessor_count
    args: list[Any] = [value for grad in grads for value in (grad, math.prod(grad.shape))]
    args += [None, 0] * (4 - len(grads))
    plan.add_launch(scale_kernel, (program_count,), grad_output, nan_flag, *args, BLOCK=2048)


def _run_loss(
    problem: LossProblem, scores: Tensor | None, grad_scores: Tensor | None, num_parts: int
) -> None:
    users, items, positives, (weights, *options), row_weights, scale, loss, nan_flag = problem
    tensors = (loss, nan_flag, row_weights, scores, grad_scores, *users, *items, *positives)
    _launch_loss(tensors, scale, num_parts, tuple(weights), *options)


@cache_plans
def _launch_loss(
    plan: LaunchPlan, buffers: Sequence[Any], scale: float, num_parts: int, *option_values: Any
) -> None:
    loss, nan_flag, row_weights, scores, grad_scores = buffers[:5]
    users, all_items = LossOperand(*buffers[5:9]), LossOperand(*buffers[9:13])
    options, positives = LossOptions(*option_values), PairArrays(*buffers[13:])
    problem = LossProblem(users, all_items, positives, options, row_weights, scale, loss, nan_flag)
    (num_users, num_behaviors), dim = users.bounds.shape, 0 if scores else users.emb.shape[1]
    layout = get_packed_layout(dim, num_parts)
    device = get_device_properties(plan.device)
    config = get_launch_config(layout.padded_dim, num_behaviors, device.compute_capability)
    program_count = int(config.programs_per_multiprocessor * device.multiprocessor_count)
    shared_arguments = {
        "behavior_weights": options.behavior_weights,
        "negative_weight": options.negative_weight,
        "grad_scale": scale * get_derivative_scale(options.penalty),
        "PENALTY": options.penalty,
        "USE_HINGE": options.hinge,
        "CLAMP_SCORES": options.clamp_scores,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "NUM_STAGES": config.num_stages,
        "num_warps": config.num_warps,
        "maxnreg": config.max_registers,
    }

    for first_item, items in _iter_chunks(problem, layout):
        plan.release_buffers()
        workspace = _prepare_chunk(plan, problem, items, first_item, layout)
        num_items = items.bounds.shape[0]
        user_blocks, user_splits = compute_splits(num_users, num_items, config, program_count)
        item_blocks, item_splits = compute_splits(num_items, num_users, config, program_count)
        if scores:
            item_splits = user_blocks
        has_item_partials = items.bounds_grad is not None and item_splits != 1
        loss_partials = plan.allocate(user_splits, num_users)
        user_partials = _allocate_partials(plan, users, user_splits)
        item_partials = (
            _allocate_partials(plan, items, item_splits) if has_item_partials else items[2:]
        )

        if scores:
            plan.add_launch(
                chcf_scores_kernel,
                (user_blocks, user_splits),
                *(
                    scores.advance(first_item),
                    workspace.metadata,
                    workspace.bitmap,
                    workspace.flags,
                ),
                *(loss_partials, grad_scores and grad_scores.advance(first_item)),
                *(user_partials[1], item_partials[1], num_users, num_items, scores.shape[1]),
                **shared_arguments,
            )
        else:
            item_programs = 0 if items.emb_grad is None else item_blocks * item_splits
            plan.add_launch(
                chcf_kernel,
                (user_blocks * user_splits + item_programs,),
                *(workspace.parts, workspace.metadata, workspace.bitmap),
                *(loss_partials, *user_partials, *item_partials),
                *(num_users, num_items, user_splits, item_splits),
                **shared_arguments,
                HAS_ROW_WEIGHTS=row_weights is not None,
                DIM=dim,
                PADDED_DIM=layout.padded_dim,
                NUM_PARTS=num_parts,
                BLOCK_K=layout.block_k,
            )

        reduced_rows = max(num_users, num_items * has_item_partials)
        plan.add_launch(
            reduce_kernel,
            (1 + ceil_div(reduced_rows * max(dim, num_behaviors), REDUCE_BLOCK),),
            *(loss_partials, *user_partials, *item_partials, loss, *users[2:], *items[2:]),
            *(workspace.flags, nan_flag, num_users, num_items, user_splits),
            *(
                item_splits if has_item_partials else -1,
                workspace.flags.shape[0],
                first_item,
                scale,
            ),
            REDUCE_LOSS=not loss.shape,
            NUM_BEHAVIORS=num_behaviors,
            DIM=dim,
            BLOCK=REDUCE_BLOCK,
        )


def _iter_chunks(problem: Any, layout: PackedLayout) -> Iterator[tuple[int, LossOperand]]:
    """The first item and the buffers of each chunk. An empty catalogue is one chunk."""
    num_users, num_behaviors = problem.users.bounds.shape
    num_items = max(problem.items.bounds.shape[0], 1)
    bitmap_bytes = ceil_div(num_users, _TILE_ROWS) * _TILE_ROWS * num_behaviors // 8
    item_bytes = max(2 * layout.num_parts * layout.padded_dim + bitmap_bytes, 1)
    chunk_count = ceil_div(num_items, max(SCRATCH_BYTES // item_bytes, MIN_CHUNK_ITEMS))
    chunk_size = ceil_div(num_items, chunk_count * _TILE_ROWS) * _TILE_ROWS
    for first_item in range(0, num_items, chunk_size):
        buffers = [buffer and buffer.slice_rows(first_item, chunk_size) for buffer in problem.items]
        yield first_item, LossOperand(*buffers)


def compute_splits(
    row_count: int, column_count: int, config: LaunchConfig, program_count: int
) -> tuple[int, int]:
    """A pass's number of blocks, and the splits of each that give at most `program_count`."""
    block_count = ceil_div(row_count, config.block_m)
    tile_count = ceil_div(column_count, config.block_n)
    return block_count, max(1, min(program_count // max(block_count, 1), tile_count))


def _allocate_partials(plan: LaunchPlan, operand: LossOperand, num_splits: int) -> list[Any]:
    grads = (operand.emb_grad, operand.bounds_grad)
    return [None if grad is None else plan.allocate(num_splits, *grad.shape) for grad in grads]


def _prepare_chunk(
    plan: LaunchPlan,
    problem: LossProblem,
    items: LossOperand,
    first_item: int,
    layout: PackedLayout,
) -> Workspace:
    users, positives = problem.users, problem.positives
    (num_users, num_behaviors), num_items = users.bounds.shape, items.bounds.shape[0]
    tables = (users.emb, items.emb, users.bounds, items.bounds, problem.row_weights)
    workspace = pack_tables(
        plan, tables, num_users, num_items, layout, num_behaviors, problem.options.alpha
    )
    plan.add_launch(
        mark_kernel,
        (num_users,),
        *(*positives, workspace.bitmap, workspace.flags),
        *(positives.indptr.shape[0] - 1, positives.indices.shape[0]),
        *(first_item, num_items, problem.items.bounds.shape[0]),
        NUM_BEHAVIORS=num_behaviors,
        BLOCK=128,
    )
    return workspace
