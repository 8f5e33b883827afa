"""LightGCN with a contrastive loss, as in SGL: BPR, plus InfoNCE between two edge-dropout views."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmb import BipartiteGraph, propagate, rank_of, softmax_loss
from fastmb.data import synthetic

LAYERS, TEMPERATURE, CONTRASTIVE_WEIGHT, EDGE_DROPOUT = 3, 0.2, 0.02, 0.1


def compute_loss(
    graph: BipartiteGraph, tables: list[Tensor], batch: Tensor, edge_masks: Tensor
) -> Tensor:
    """`tables` are the user and item embeddings, `batch` is (3, B) users, positive items and
    negative items, and `edge_masks` is (2, graph.num_edges)."""
    users, positives, negatives = batch
    user_emb, item_emb = propagate(graph, *tables, layers=LAYERS)
    margins = (user_emb[users] * (item_emb[positives] - item_emb[negatives])).sum(1)
    loss = F.softplus(-margins).mean()

    views = [propagate(graph, *tables, layers=LAYERS, edge_weight=mask) for mask in edge_masks]
    # Each node of the first view must select itself among all users, or items, of the second.
    for first, second, nodes in zip(*views, (users, positives), strict=True):
        queries, keys = F.normalize(first[nodes]), F.normalize(second)
        loss += CONTRASTIVE_WEIGHT * softmax_loss(queries, keys, nodes, temperature=TEMPERATURE)
    return loss


def sample_edge_masks(graph: BipartiteGraph, device: torch.device) -> Tensor:
    return (torch.rand(2, graph.num_edges, device=device) >= EDGE_DROPOUT).float()


def main() -> None:
    torch.manual_seed(0)
    views = synthetic.shop(users=1000, items=500, views=20_000)["view"]  # a SciPy matrix
    graph = BipartiteGraph(views)
    edges = torch.stack([torch.tensor(indices).long() for indices in views.nonzero()])
    tables = [(0.1 * torch.randn(row_count, 32)).requires_grad_() for row_count in views.shape]
    optimizer = torch.optim.Adam(tables, lr=0.05)
    for _ in range(60):
        pairs = edges[:, torch.randint(graph.num_edges, (1024,))]
        batch = torch.cat([pairs, torch.randint(graph.num_items, (1, 1024))])
        loss = compute_loss(graph, tables, batch, sample_edge_masks(graph, edges.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    user_emb, item_emb = propagate(graph, *tables, layers=LAYERS)
    median_rank = rank_of(user_emb[edges[0]], item_emb, edges[1]).median()
    print(f"The median viewed item ranks {median_rank} of {graph.num_items}.")
    assert median_rank < 50


if __name__ == "__main__":
    main()
