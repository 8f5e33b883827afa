"""examples/contrastive_lightgcn.py in plain PyTorch, for its test and its benchmark."""

import torch
import torch.nn.functional as F

from examples.contrastive_lightgcn import CONTRASTIVE_WEIGHT, LAYERS, TEMPERATURE


def make_twin_loss(edges, num_users, num_items):
    """Return `compute_loss(tables, batch, edge_masks)` for the unique (2, E) `edges`."""
    num_nodes, users, items = num_users + num_items, edges[0], edges[1] + num_users
    rows, columns = torch.cat([users, items]), torch.cat([items, users])
    order = (rows * num_nodes + columns).argsort()
    rows, columns, edge_ids = rows[order], columns[order], order % len(users)
    indptr = torch.searchsorted(rows, torch.arange(num_nodes + 1, device=rows.device))

    def build_adjacency(edge_mask):
        weights = edge_mask[edge_ids]
        scales = weights.new_zeros(num_nodes).index_add_(0, rows, weights).clamp(min=1).rsqrt()
        values = weights * scales[rows] * scales[columns]
        shape = (num_nodes, num_nodes)
        return torch.sparse_csr_tensor(indptr, columns, values, shape, check_invariants=False)

    def run_lightgcn(adjacency, tables):
        total = layer = torch.cat(tables)
        for _ in range(LAYERS):
            layer = torch.sparse.mm(adjacency, layer)
            total = total + layer
        return (total / (LAYERS + 1)).split([num_users, num_items])

    full_adjacency = build_adjacency(torch.ones(len(users), device=rows.device))

    def compute_loss(tables, batch, edge_masks):
        user_emb, item_emb = run_lightgcn(full_adjacency, tables)
        margins = (user_emb[batch[0]] * (item_emb[batch[1]] - item_emb[batch[2]])).sum(1)
        loss = -F.logsigmoid(margins).mean()
        views = [run_lightgcn(build_adjacency(mask), tables) for mask in edge_masks]
        for first, second, nodes in zip(*views, batch[:2], strict=True):
            logits = F.normalize(first[nodes]) / TEMPERATURE @ F.normalize(second).T
            loss = loss + CONTRASTIVE_WEIGHT * F.cross_entropy(logits, nodes)
        return loss

    return compute_loss
