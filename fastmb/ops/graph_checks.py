"""Validates the graph ops' arguments against their graph, and chooses the embeddings' dtype."""

import torch
from torch import Tensor

from fastmb.ops import checks, numerics
from fastmb.ops.executor import TensorPair, cast_pair
from fastmb.ops.graph import BipartiteGraph


def check_graph(
    graph: BipartiteGraph, user_emb: Tensor, item_emb: Tensor, edge_weight: Tensor | None
) -> None:
    """Check that `graph` matches the valid embeddings and `edge_weight`."""
    _check_graph_device(graph, "user_emb", user_emb)
    _check_row_count("user_emb", user_emb, graph.num_users, "users")
    _check_row_count("item_emb", item_emb, graph.num_items, "items")
    if edge_weight is None:
        return
    _check_vector(graph, "edge_weight", edge_weight, graph.num_edges)
    if edge_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "edge_weight has requires_grad=True, but propagate has no gradient for it; "
            "pass learned weights to spmm as values"
        )
    if edge_weight.is_cpu and not torch.compiler.is_compiling() and (edge_weight < 0).any():
        raise ValueError(f"edge_weight must be non-negative; got {edge_weight.min().item()}")


def check_node_table(graph: BipartiteGraph, name: str, table: Tensor) -> None:
    """Check that `table` has a row for each user and item of `graph`."""
    checks.check_embedding_table(name, table)
    _check_graph_device(graph, name, table)
    _check_row_count(name, table, graph.num_users + graph.num_items, "users and items")


def check_entry_values(graph: BipartiteGraph, name: str, values: Tensor) -> None:
    """Check that `values` has an element for each column of `graph.edge_index`."""
    _check_graph_type(graph)
    _check_vector(graph, name, values, graph.indices.shape[0])


def _check_graph_type(graph: BipartiteGraph) -> None:
    if not isinstance(graph, BipartiteGraph):
        raise TypeError(f"graph must be a BipartiteGraph; got {type(graph)}")


def _check_graph_device(graph: BipartiteGraph, name: str, tensor: Tensor) -> None:
    _check_graph_type(graph)
    if (device := graph.indptr.device) != tensor.device:
        raise ValueError(f"{name} is on {tensor.device}, but graph is on {device}")


def _check_row_count(name: str, table: Tensor, row_count: int, row_name: str) -> None:
    if table.shape[0] != row_count:
        raise ValueError(f"{name} has {table.shape[0]} rows, but graph has {row_count} {row_name}")


def _check_vector(graph: BipartiteGraph, name: str, vector: Tensor, length: int) -> None:
    if not isinstance(vector, Tensor) or vector.shape != (length,):
        actual = tuple(vector.shape) if isinstance(vector, Tensor) else type(vector)
        raise ValueError(f"{name} must be a tensor of shape ({length},); got {actual}")
    if vector.layout != torch.strided or vector.is_complex():
        raise TypeError(f"{name} must be dense and real; got {vector.dtype}, {vector.layout}")
    _check_graph_device(graph, name, vector)


def get_autocast_dtype(emb: Tensor) -> torch.dtype:
    """Autocast's dtype if it is enabled and `emb` is float32, else the dtype of `emb`."""
    device_type = "cuda" if emb.is_cuda else "cpu" if emb.is_cpu else None
    if emb.dtype == torch.float32 and device_type and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return emb.dtype


def cast_embeddings(user_emb: Tensor, item_emb: Tensor) -> TensorPair:
    """Both embeddings in one dtype: autocast's if both are float32, else their common dtype."""
    if user_emb.dtype == item_emb.dtype:
        return cast_pair((user_emb, item_emb), get_autocast_dtype(user_emb))
    return cast_pair((user_emb, item_emb), numerics.get_compute_dtype(user_emb, item_emb))


def restore_dtypes(embeddings: TensorPair, user_emb: Tensor, item_emb: Tensor) -> TensorPair:
    """Undo the promotion by `cast_embeddings` of inputs whose dtypes differ."""
    if user_emb.dtype == item_emb.dtype:
        return embeddings
    return embeddings[0].to(user_emb.dtype), embeddings[1].to(item_emb.dtype)
