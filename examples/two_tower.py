"""A plain PyTorch two-tower model, trained with the CHCF loss and served with `top_k`."""

import torch
from torch import nn

from fastmb import CHCFLoss, Pairs, rank_of, top_k
from fastmb.data import synthetic

torch.manual_seed(0)
data = synthetic.shop(users=1000, items=500, views=40_000)
view, cart, buy = (data[name] for name in data.behaviors)  # SciPy matrices, (num_users, num_items)
num_users, num_items = buy.shape


def build_tower(num_embeddings: int) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(num_embeddings, 32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)
    )


user_tower, item_tower = build_tower(num_users), build_tower(num_items)
all_items = torch.arange(num_items)

pairs = Pairs.from_matrices([view, cart, buy])
criterion = CHCFLoss(num_users, num_items, num_behaviors=3)
model = nn.ModuleList([user_tower, item_tower, criterion])
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(40):
    for users in torch.randperm(num_users).split(128):
        loss = criterion(user_tower(users), item_tower(all_items), pairs[users])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

item_vectors = criterion.ranking_vectors(item_tower(all_items))
users, purchased_items = (torch.tensor(index) for index in buy.nonzero())
median_rank = rank_of(user_tower(users), item_vectors, purchased_items).median()
print(f"The median training purchase ranks {median_rank} of {num_items}.")
assert median_rank < 25

users = torch.arange(3)
_, top_items = top_k(user_tower(users), item_vectors, 5, exclude=pairs[users])
print("New items for three users:", top_items)
