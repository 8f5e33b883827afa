"""The graph examples' models in plain PyTorch, on the same parameters. bench/ times them too."""

import torch
import torch.nn.functional as F

from tests import graph_reference


def make_sparse_layer(edge_index, num_nodes, dtype=torch.float32):
    """The function x ↦ Â x, with `torch.sparse.mm`."""
    weights = torch.ones_like(edge_index[0], dtype=dtype)
    values = graph_reference.normalize(edge_index, weights, num_nodes)
    shape = (num_nodes, num_nodes)
    matrix = torch.sparse_coo_tensor(edge_index.flip(0), values, shape, check_invariants=True)
    matrix = matrix.coalesce()
    return lambda x: torch.sparse.mm(matrix, x)


def run_normalized_cascade(model, layers):
    """`NormalizedCascade.forward`, given each behaviour's function x ↦ Â x."""
    blocks = [model.embedding]
    for layer in layers:
        blocks.append(blocks[-1] + F.normalize(layer(blocks[-1])))
    return blocks[1:]


def run_edge_attention(model, edge_index, attend=graph_reference.attend):
    """`EdgeAttention.forward`."""
    x = model.embedding
    for query in model.queries:
        x = x + attend(edge_index, query(x), x, x)
    return x.split([model.graph.num_users, model.graph.num_items])
