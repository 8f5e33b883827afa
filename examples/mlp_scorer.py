"""CHCF over scores that are not dot products."""

import torch
from torch import nn

from fastmb import CHCFLoss
from fastmb.data import synthetic

torch.manual_seed(0)
data = synthetic.shop(users=300, items=200, views=10_000)
user_emb, item_emb = nn.Embedding(data.num_users, 16), nn.Embedding(data.num_items, 16)
mlp = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 1))
criterion = CHCFLoss(data.num_users, data.num_items, num_behaviors=3)
optimizer = torch.optim.Adam(nn.ModuleList([user_emb, item_emb, mlp, criterion]).parameters(), 0.02)


def compute_scores(users: torch.Tensor) -> torch.Tensor:
    return mlp(user_emb(users)[:, None] * item_emb.weight).squeeze(2)  # (len(users), num_items)


for _ in range(60):
    for users in torch.randperm(data.num_users).split(64):
        loss = criterion.from_scores(compute_scores(users), data.pairs[users])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

purchase_mask = torch.tensor(data["buy"].toarray())
top_items = criterion.ranking_scores(compute_scores(torch.arange(data.num_users))).topk(10).indices
recall = purchase_mask.gather(1, top_items).sum() / purchase_mask.sum()
print(f"{recall:.0%} of the training purchases are in their user's top 10.")
assert recall > 0.4
