"""The models that the CHCF paper compares with, on fastmb's own training loop and optimisers."""

import torch
import torch.nn.functional as F
from torch import nn

from bench import torch_ops
from fastmb import BipartiteGraph
from fastmb.distributed import SINGLE_PROCESS
from fastmb.models.base import Model
from fastmb.models.chcf import get_default_behavior_weights, get_default_negative_weight
from fastmb.models.optimizer import FusedOptimizer

DIM = 64


class Baseline(Model):
    def __init__(self, data, device, seed=0):
        super().__init__(data.pairs.to(device), seed, SINGLE_PROCESS)
        torch.manual_seed(seed)
        self.num_behaviors = len(data.behaviors)
        self.user_emb, self.item_emb = (
            create_normal_parameter(n, DIM, std=0.01) for n in data.pairs.shape
        )
        self.create_parameters(data)
        self.to(device)
        learning_rates = {name: self.learning_rate for name, _ in self.named_parameters()}
        self.optimizer = FusedOptimizer(self.method, self, learning_rates)


def create_normal_parameter(*shape, std):
    return nn.Parameter(torch.randn(shape) * std)


class Regression(Baseline):
    """Scores regress to 1 and 0, with a head per behaviour: the paper's ablation CHCF-O.

    The sum over all pairs comes from d × d Gram matrices, so the B × V block is never formed.
    """

    method, learning_rate, batch_size = "adagrad", 0.05, 256

    def create_parameters(self, data):
        self.head = nn.Parameter(torch.full((self.num_behaviors, DIM), 0.01))

    def compute_heads(self):
        return self.head

    def compute_regression_loss(self, users, user_emb, item_emb, heads):
        density = len(self.pairs.indices) / len(self.pairs) / self.pairs.num_items
        unobserved_weight = get_default_negative_weight(density)
        gram = (user_emb.T @ user_emb) * (item_emb.T @ item_emb)
        user, entry = self.pairs[users].arrays.get_entry_indices("users")
        products = user_emb.index_select(0, user) * item_emb.index_select(
            0, self.pairs.indices[entry]
        )
        scores = products @ heads.T
        observed = (
            self.pairs.masks[entry, None] >> torch.arange(len(heads), device=users.device) & 1
        )
        losses = unobserved_weight * (heads @ gram * heads).sum(1)
        corrections = observed * ((1 - unobserved_weight) * scores.square() - 2 * scores)
        losses = losses + corrections.sum(0)
        return losses @ losses.new_tensor(get_default_behavior_weights(len(heads)))

    def loss(self, users):
        batch_emb = F.dropout(F.embedding(users, self.user_emb, sparse=True), 0.5)
        return self.compute_regression_loss(users, batch_emb, self.item_emb, self.compute_heads())

    def vectors(self):
        return self.user_emb * self.compute_heads()[-1], self.item_emb


class EHCF(Regression):
    """Each behaviour's head is a linear function of all those before it."""

    def create_parameters(self, data):
        num_transforms = self.num_behaviors * (self.num_behaviors - 1) // 2
        self.head = nn.Parameter(torch.full((DIM,), 0.01))
        self.transfers = create_normal_parameter(num_transforms, DIM, DIM, std=DIM**-0.5)
        self.biases = nn.Parameter(torch.full((num_transforms, DIM), 0.01))

    def compute_heads(self):
        heads, transforms = [self.head], zip(self.transfers, self.biases, strict=True)
        for _ in range(1, self.num_behaviors):
            heads.append(
                sum(
                    weight @ head + bias
                    for head, (weight, bias) in zip(heads, transforms, strict=False)
                )
            )
        return torch.stack(heads)

    def loss(self, users):
        return super().loss(users) + 1e-4 / 2 * self.transfers.square().sum()


class GHCF(Regression):
    """Four graph layers over all behaviours, each behaviour with a relation vector."""

    method, learning_rate, weight_decay = "adam", 1e-3, 0.01

    def create_parameters(self, data):
        self.graphs = nn.ModuleList(BipartiteGraph(data[name]) for name in data.behaviors)
        self.relations = create_normal_parameter(self.num_behaviors, DIM, std=DIM**-0.5)
        self.weights, self.relation_weights = (
            create_normal_parameter(4, DIM, DIM, std=DIM**-0.5) for _ in range(2)
        )

    def encode(self, training):
        products = [
            torch_ops.make_propagation_layer(graph, "embedding_bag", 0.1 * training)
            for graph in self.graphs
        ]
        nodes, relations = [torch.cat([self.user_emb, self.item_emb])], [self.relations]
        for weight, relation_weight in zip(self.weights, self.relation_weights, strict=True):
            parts = zip(
                get_default_behavior_weights(self.num_behaviors),
                products,
                relations[-1],
                strict=True,
            )
            layer = sum(
                behavior_weight
                * F.leaky_relu(product(nodes[-1]) @ (relation[:, None] * weight), 0.2)
                for behavior_weight, product, relation in parts
            )
            nodes.append(F.dropout(layer, 0.2, training))
            relations.append(relations[-1] @ relation_weight)
        return *(sum(nodes) / 5).split(self.pairs.shape), sum(relations) / 5

    def loss(self, users):
        user_emb, item_emb, heads = self.encode(training=True)
        batch_emb = user_emb.index_select(0, users)
        l2_penalty = batch_emb.square().sum() + item_emb.square().sum()
        regression_loss = self.compute_regression_loss(users, batch_emb, item_emb, heads)
        return regression_loss + self.weight_decay / 2 * l2_penalty

    def vectors(self):
        user_emb, item_emb, heads = self.encode(training=False)
        return user_emb * heads[-1], item_emb


class NMTR(Baseline):
    """A small network per behaviour, cascaded, on sampled negatives. It has no dot product."""

    method, learning_rate, batch_size = "adagrad", 0.01, 2048

    def create_parameters(self, data):
        self.hidden = create_normal_parameter(self.num_behaviors * DIM, DIM, std=DIM**-0.5)
        self.head = create_normal_parameter(self.num_behaviors, DIM, std=DIM**-0.5)
        self.bias = nn.Parameter(torch.zeros(data.num_items, self.num_behaviors))
        # An epoch iterates over `self.users`, which here indexes the observed pairs.
        self.pair_users = self.pairs.get_row_indices()
        self.users = torch.arange(len(self.pair_users), device=self.pairs.device)
        self.keys = self.pair_users * data.num_items + self.pairs.indices

    def compute_logits(self, users, items):
        """Return (B, N, num_behaviors) logits for (B,) `users` and (B, N) `items`."""
        products = F.embedding(users, self.user_emb)[:, None] * F.embedding(items, self.item_emb)
        hidden = (products @ self.hidden.T).relu().unflatten(2, self.head.shape)
        outputs, bias = (hidden * self.head).sum(3), F.embedding(items, self.bias)
        logits = [outputs[..., 0] + bias[..., 0]]
        for k in range(1, self.num_behaviors):
            logits.append((outputs[..., k] + logits[-1]) / 2 + bias[..., k])
        return torch.stack(logits, 2)

    def loss(self, entries):
        users, num_items = self.pair_users[entries], self.pairs.num_items
        items = torch.randint(num_items, (len(entries), 5), device=entries.device)
        items[:, 0] = self.pairs.indices[entries]
        keys = users[:, None] * num_items + items
        index = torch.searchsorted(self.keys, keys).clamp_max(len(self.keys) - 1)
        masks = self.pairs.masks[index] * (self.keys[index] == keys)
        labels = masks[..., None] >> torch.arange(self.num_behaviors, device=keys.device) & 1
        return F.binary_cross_entropy_with_logits(self.compute_logits(users, items), labels.float())
