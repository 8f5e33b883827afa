"""PyG's LightGCN trained with fastmb's `propagate` and `CHCFLoss`."""

import torch
from torch_geometric.nn import LightGCN
from torch_geometric.utils import to_undirected

from fastmb import BipartiteGraph, CHCFLoss, Pairs, propagate
from fastmb.data import synthetic

torch.manual_seed(0)
data = synthetic.shop(users=1000, items=500, views=40_000)
num_users, num_items = data.num_users, data.num_items
edges = [
    torch.stack([torch.tensor(indices) for indices in data[name].nonzero()])
    for name in data.behaviors
]
# PyG expects undirected edges, with item indices offset by num_users.
edge_index = to_undirected(edges[0] + torch.tensor([[0], [num_users]]))
model = LightGCN(num_users + num_items, embedding_dim=32, num_layers=2)

graph = BipartiteGraph(edge_index, num_users=num_users, num_items=num_items)


def get_embedding() -> tuple[torch.Tensor, torch.Tensor]:
    embeddings = model.embedding.weight.split([num_users, num_items])
    return propagate(graph, *embeddings, layers=model.num_layers)


pairs = Pairs.from_edges(edges, num_users=num_users, num_items=num_items)
criterion = CHCFLoss(num_users, num_items, num_behaviors=3)
optimizer = torch.optim.Adam([*model.parameters(), *criterion.parameters()], lr=0.01)
for _ in range(20):
    for batch in torch.randperm(num_users).split(128):
        user_emb, item_emb = get_embedding()
        loss = criterion(user_emb[batch], item_emb, pairs[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

outputs = torch.cat(get_embedding()), model.get_embedding(edge_index)
torch.testing.assert_close(*outputs)
grads = [torch.autograd.grad(output.sin().sum(), model.embedding.weight) for output in outputs]
torch.testing.assert_close(*grads)
print(f"Final loss {loss.item():.0f}. Embeddings and gradients match PyG's.")
