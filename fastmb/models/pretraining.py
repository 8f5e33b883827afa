"""`pretrain`: initializes the embeddings of a `CascadeGCN` for training with BPR."""

from typing import Any

import torch

from fastmb.distributed import Communicator
from fastmb.models.chcf import CHCFModel
from fastmb.models.encoders import GraphEncoder
from fastmb.nn.cascade import CascadeGCN
from fastmb.ops.pairs import Pairs
from fastmb.settings import Settings

EPOCHS = 120
LEARNING_RATE = 0.4


def pretrain(
    model: CascadeGCN,
    *,
    epochs: int = EPOCHS,
    seed: int = 0,
    group: Any = None,
    warm_start: bool = False,
) -> CascadeGCN:
    """Overwrite the layer-0 embeddings of `model` with pretrained ones, and return `model`.

    Only the first block is trained, with the CHCF loss over all behaviors. The ranks of a process
    `group` split each batch and end with the same embeddings. With `warm_start`, training starts
    from the current embeddings.
    """
    if not isinstance(model, CascadeGCN):
        raise TypeError(f"model must be a CascadeGCN; got {type(model).__name__}")
    if model.user_embedding is None or model.item_embedding is None:
        raise TypeError("model must be a CascadeGCN with its own embeddings; got embeddings=False")
    sizes = {"num_users": model.num_users, "num_items": model.num_items}
    with torch.device("cpu"):
        pairs = Pairs.from_edges([graph.get_edge_index() for graph in model.graphs], **sizes)
    with torch.random.fork_rng(devices=[]):
        first_block = GraphEncoder(
            [model.graphs[0]], dim=model.dim, layers=model.layers[0], combine=model.combine
        )
    density = max(len(pairs.indices), 1) / (model.num_users * model.num_items)
    # Without a head and item bounds, the loss trains the block's unscaled dot product.
    settings = Settings(
        seed=seed,
        dim=model.dim,
        epochs=epochs,
        history=False,
        bounds="user",
        dropout=0.25,
        negative_weight=min(6 * density**0.75, 1.0),
        learning_rate=LEARNING_RATE,
    )
    pretraining_model = CHCFModel(
        first_block,
        pairs.to(model.user_embedding.weight.device),
        settings,
        Communicator(group),
        has_head=False,
    )
    if warm_start:
        first_block.user_embedding.load_state_dict(model.user_embedding.state_dict())
        first_block.item_embedding.load_state_dict(model.item_embedding.state_dict())
    for epoch in range(1, epochs + 1):
        pretraining_model.train_epoch(epoch)
    with torch.no_grad():
        model.user_embedding.weight.copy_(first_block.user_embedding.weight)
        model.item_embedding.weight.copy_(first_block.item_embedding.weight)
    return model
