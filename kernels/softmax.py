"""Launches the softmax loss: pack, the three kernels of `softmax_main.py`, and reduce."""

from collections.abc import Sequence
from typing import Any

from fastmb.kernels.arguments import SoftmaxProblem
from fastmb.kernels.chcf import REDUCE_BLOCK, compute_splits, get_launch_config
from fastmb.kernels.chcf_reduce import reduce_kernel
from fastmb.kernels.launch import ceil_div, get_block_dim, get_device_properties
from fastmb.kernels.packing import get_packed_layout, get_part_count, pack_tables
from fastmb.kernels.plan import LaunchPlan, cache_plans
from fastmb.kernels.softmax_main import combine_kernel, keys_kernel, queries_kernel
from fastmb.kernels.tiles import TILE_ROWS

PROGRAMS_PER_MULTIPROCESSOR = 2  # as many as its registers hold
_COMBINE_ROWS = 8


def softmax_loss(problem: SoftmaxProblem) -> None:
    """Fill the outputs of `problem`."""
    *tensors, inverse_temperature, scale = problem
    _launch_loss(tensors, inverse_temperature, scale, get_part_count(problem.queries, problem.keys))


@cache_plans
def _launch_loss(
    plan: LaunchPlan,
    buffers: Sequence[Any],
    inverse_temperature: float,
    scale: float,
    num_parts: int,
) -> None:
    queries, keys, targets, row_weights, queries_grad, keys_grad, loss, nan_flag = buffers
    (num_queries, dim), num_keys = queries.shape, keys.shape[0]
    layout, device = get_packed_layout(dim, num_parts), get_device_properties(plan.device)
    config = get_launch_config(layout.padded_dim, 0, device.compute_capability)
    program_count = PROGRAMS_PER_MULTIPROCESSOR * device.multiprocessor_count
    query_blocks, query_splits = compute_splits(num_queries, num_keys, config, program_count)
    key_blocks, key_splits = compute_splits(num_keys, num_queries, config, program_count)
    pass_arguments = {
        "num_queries": num_queries,
        "num_keys": num_keys,
        "inverse_temperature": inverse_temperature,
        "DIM": dim,
        "PADDED_DIM": layout.padded_dim,
        "NUM_PARTS": num_parts,
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": layout.block_k,
        "NUM_STAGES": config.num_stages,
        "num_warps": config.num_warps,
        "maxnreg": config.max_registers,
    }

    parts, metadata, _, flags = pack_tables(
        plan, (queries, keys, None, None, None), num_queries, num_keys, layout
    )
    query_partials = (
        plan.allocate(query_splits, num_queries),
        plan.allocate(query_splits, num_queries),
        queries_grad and plan.allocate(query_splits, num_queries, dim),
    )
    plan.add_launch(
        queries_kernel,
        (query_blocks, query_splits),
        *(parts, metadata, targets, *query_partials),
        **pass_arguments,
    )

    padded_queries = ceil_div(num_queries, TILE_ROWS.value) * TILE_ROWS.value
    losses, statistics = plan.allocate(num_queries), plan.allocate(padded_queries, 2)
    target_terms = targets and plan.allocate(padded_queries, 2)
    plan.add_launch(
        combine_kernel,
        (padded_queries // _COMBINE_ROWS,),
        *(queries, keys, targets, row_weights, *query_partials),
        *(losses, queries_grad, statistics, target_terms),
        *(num_queries, num_keys, query_splits, inverse_temperature, scale),
        DIM=dim,
        BLOCK_ROWS=_COMBINE_ROWS,
        BLOCK_D=get_block_dim(dim),
    )

    has_key_partials = keys_grad is not None and key_splits > 1
    key_partials = plan.allocate(key_splits, num_keys, dim) if has_key_partials else keys_grad
    if keys_grad:
        plan.add_launch(
            keys_kernel,
            (key_blocks, key_splits),
            *(parts, metadata, statistics, target_terms, key_partials),
            **pass_arguments,
        )

    plan.add_launch(
        reduce_kernel,
        (1 + ceil_div(num_keys * dim * has_key_partials, REDUCE_BLOCK),),
        *(losses, None, None, key_partials, None, loss, None, None, keys_grad, None),
        *(flags, nan_flag, num_queries, num_keys),
        user_splits=1,
        item_splits=key_splits if has_key_partials else -1,
        flag_count=flags.shape[0],
        first_item=0,
        loss_scale=scale,
        REDUCE_LOSS=not loss.shape,
        NUM_BEHAVIORS=0,
        DIM=dim,
        BLOCK=REDUCE_BLOCK,
    )
