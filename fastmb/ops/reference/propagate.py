"""The graph ops. A row of the CSR is an edge's target, and its entries are the sources."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmb.kernels.arguments import GraphArrays

_CHUNK_ELEMENTS = 2**20


def get_sources(indices: Tensor, num_users: int) -> Tensor:
    """Each entry's source as an int64 node index, with the items numbered after the users."""
    edge_count = indices.shape[0] // 2
    return torch.cat([indices[:edge_count].long() + num_users, indices[edge_count:]])


def expand_rows(indptr: Tensor, row_values: Tensor, entry_count: int) -> Tensor:
    """For each entry, its row's element of `row_values`."""
    return row_values.repeat_interleave(indptr.diff(), output_size=entry_count)


def get_targets(indptr: Tensor, entry_count: int) -> Tensor:
    """Each entry's row."""
    return torch.repeat_interleave(indptr.diff(), output_size=entry_count)


def reduce_rows(indptr: Tensor, values: Tensor, reduction: str) -> Tensor:
    """The "sum" or "max" of each row's `values`."""
    return torch.segment_reduce(values, reduction, offsets=indptr, unsafe=True)


def normalize_edges(indptr: Tensor, indices: Tensor, weights: Tensor, num_users: int) -> Tensor:
    """Each entry's weight ÷ √(the product of its endpoints' weighted degrees)."""
    degrees = reduce_rows(indptr, weights, "sum")
    scales = degrees.rsqrt().masked_fill(degrees == 0, 0)
    row_scales = expand_rows(indptr, scales, len(indices))
    source_scales = scales[get_sources(indices, num_users)]
    # The scales' product overflows if both degrees are subnormal. Ordering them by size gives both
    # directions of an edge the same bits.
    return weights * row_scales.maximum(source_scales) * row_scales.minimum(source_scales)


def spmm(graph: GraphArrays, x: Tensor, num_users: int) -> Tensor:
    """For each node, the sum of value × x[source] over its entries."""
    _check_structure(graph.indptr, graph.indices, num_users)
    sources = get_sources(graph.indices, num_users)
    return F.embedding_bag(
        sources, x, graph.indptr[:-1], mode="sum", per_sample_weights=graph.values
    )


def propagate(
    graph: GraphArrays, users: Tensor, items: Tensor, layer_weights: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Σ layer_weights[l] × Â^l x, for x = (users, items). A weight of 0 omits its layer."""
    layer = torch.cat([users, items])
    total = torch.zeros_like(layer)
    for index, weight in enumerate(layer_weights):
        layer = spmm(graph, layer, len(users)) if index else layer
        total = total + weight * layer if weight else total
    # The op's outputs must not share storage.
    return total[: len(users)].clone(), total[len(users) :].clone()


def edge_dot(indptr: Tensor, indices: Tensor, x: Tensor, y: Tensor, num_users: int) -> Tensor:
    """For each entry, x[target] · y[source]."""
    _check_structure(indptr, indices, num_users)
    chunk_size = _CHUNK_ELEMENTS // x.shape[1]
    targets = get_targets(indptr, len(indices)).split(chunk_size)
    sources = get_sources(indices, num_users).split(chunk_size)
    chunks = zip(targets, sources, strict=True)
    return torch.cat([(x[target] * y[source]).sum(1) for target, source in chunks])


def edge_softmax(indptr: Tensor, scores: Tensor) -> Tensor:
    """The softmax of each row's `scores`, and 0 where they are all −inf."""
    _check_row_pointer(indptr, len(scores))
    maxima = reduce_rows(indptr, scores, "max").clamp(min=torch.finfo(scores.dtype).min)
    exponentials = (scores - expand_rows(indptr, maxima, len(scores))).exp()
    # A row's maximum contributes 1, so the clamp changes only a sum of 0.
    return exponentials / broadcast_row_sums(indptr, exponentials).clamp(min=1)


def broadcast_row_sums(indptr: Tensor, values: Tensor) -> Tensor:
    """For each entry, the sum of `values` over its row."""
    return expand_rows(indptr, reduce_rows(indptr, values, "sum"), len(values))


def _check_row_pointer(indptr: Tensor, entry_count: int) -> None:
    if (indptr.diff() < 0).any() or indptr[0] != 0 or indptr[-1] != entry_count:
        raise ValueError("graph has a malformed row pointer")


def _check_structure(indptr: Tensor, indices: Tensor, num_users: int) -> None:
    _check_row_pointer(indptr, len(indices))
    sizes = (len(indptr) - 1 - num_users, num_users)
    for side_indices, size in zip(indices.tensor_split(2), sizes, strict=True):
        if ((side_indices < 0) | (side_indices >= size)).any():
            raise IndexError("graph has an index out of range")
