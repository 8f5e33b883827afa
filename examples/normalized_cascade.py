"""A cascade over behaviours that normalises between layers, on fastmb's `spmm`.

Each behaviour's graph adds a residual of unit length to every node that has an edge in it, and has
its own BPR loss on the result:

    x ← x + Â x / ‖Â x‖
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastmb import BipartiteGraph, rank_of, spmm
from fastmb.data import synthetic


class NormalizedCascade(nn.Module):
    def __init__(self, graphs: list[BipartiteGraph], dim: int = 64) -> None:
        super().__init__()
        self.graphs = nn.ModuleList(graphs)
        num_nodes = graphs[0].num_users + graphs[0].num_items
        self.embedding = nn.Parameter(0.1 * torch.randn(num_nodes, dim))  # users, then items

    def forward(self) -> list[Tensor]:
        x, blocks = self.embedding, []
        for graph in self.graphs:
            # An isolated node gets exactly 0 from spmm, so normalize has no noise to amplify.
            x = x + F.normalize(spmm(graph, x))
            blocks.append(x)
        return blocks


def sample_triples(graph: BipartiteGraph, batch_size: int) -> Tensor:
    """(3, batch_size) nodes: a user, one of the user's items, and a random item."""
    edges = graph.get_edge_index()
    triples = F.pad(edges[:, torch.randint(edges.shape[1], (batch_size,))], (0, 0, 0, 1))
    triples[2].random_(graph.num_items)
    triples[1:] += graph.num_users
    return triples


def compute_loss(blocks: list[Tensor], batches: list[Tensor]) -> Tensor:
    losses = []
    for x, triples in zip(blocks, batches, strict=True):
        users, positives, negatives = F.embedding(triples, x)
        losses.append(-F.logsigmoid((users * (positives - negatives)).sum(1)).mean())
    return torch.stack(losses).sum()


def main() -> None:
    torch.manual_seed(0)
    data = synthetic.shop(users=1000, items=500, views=40_000)
    model = NormalizedCascade([BipartiteGraph(data[name]) for name in data.behaviors])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        loss = compute_loss(model(), [sample_triples(graph, 1024) for graph in model.graphs])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    user_emb, item_emb = model()[-1].split([data.num_users, data.num_items])
    users, items = model.graphs[-1].get_edge_index()
    median_rank = rank_of(user_emb[users], item_emb, items).median()
    print(f"The median training purchase ranks {median_rank} of {data.num_items}.")
    assert median_rank < 25


if __name__ == "__main__":
    main()
