"""Attention over a user-item graph, on fastmb's `edge_dot`, `edge_softmax` and `spmm`.

Each layer adds to a node the mean of its neighbours under learned weights:

    x[t] ← x[t] + Σ_s a[t, s] x[s],    a[t, ·] = softmax over t's neighbours s of (W x[t]) · x[s]
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastmb import BipartiteGraph, edge_dot, edge_softmax, spmm
from fastmb.data import synthetic


class EdgeAttention(nn.Module):
    def __init__(self, graph: BipartiteGraph, dim: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.graph = graph
        num_nodes = graph.num_users + graph.num_items
        self.embedding = nn.Parameter(0.1 * torch.randn(num_nodes, dim))  # users, then items
        self.queries = nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in range(layers))

    def forward(self) -> tuple[Tensor, ...]:
        x = self.embedding
        for query in self.queries:
            attention = edge_softmax(self.graph, edge_dot(self.graph, query(x), x))
            x = x + spmm(self.graph, x, attention)
        return x.split([self.graph.num_users, self.graph.num_items])


def compute_scores(user_emb: Tensor, item_emb: Tensor, users: Tensor, items: Tensor) -> Tensor:
    return (F.embedding(users, user_emb) * F.embedding(items, item_emb)).sum(-1)


def compute_loss(user_emb: Tensor, item_emb: Tensor, users: Tensor, items: Tensor) -> Tensor:
    """BPR. `items` is (2, batch_size): the users' purchases, then random items."""
    positives, negatives = compute_scores(user_emb, item_emb, users, items)
    return -F.logsigmoid(positives - negatives).mean()


def sample_batch(purchases: Tensor, num_items: int, batch_size: int) -> tuple[Tensor, Tensor]:
    users, items = purchases[:, torch.randint(purchases.shape[1], (batch_size,))]
    return users, torch.stack([items, torch.randint_like(items, num_items)])


def main() -> None:
    torch.manual_seed(0)
    data = synthetic.shop(users=1000, items=500, views=40_000)
    model = EdgeAttention(BipartiteGraph(data["view"]), dim=32)
    purchases = BipartiteGraph(data["buy"]).get_edge_index()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        loss = compute_loss(*model(), *sample_batch(purchases, data.num_items, 1024))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    positives, negatives = compute_scores(*model(), *sample_batch(purchases, data.num_items, 4096))
    auc = (positives > negatives).float().mean()
    print(f"A training purchase outranks a random item with probability {auc:.3f}.")
    assert auc > 0.95


if __name__ == "__main__":
    main()
