"""Encoders: modules whose `forward()` returns (num_users, d) and (num_items, d) embeddings."""

from typing import Any

import torch
from torch import Tensor, nn

from fastmb.nn.cascade import INITIAL_STD, CascadeGCN


class EmbeddingEncoder(nn.Module):
    """The encoder of MF and GMF: an independent embedding per user and per item.

    Attributes:
        output_dim: the dimension of the returned embeddings.
        is_shardable: whether each output row depends on its own input row only, so that items
            can be sharded across ranks and user gradients can be sparse.
        num_blocks: the number of graph convolution blocks.
        initial_std, default_learning_rate: of the embeddings, under the CHCF loss.
        gpu_kernels: (backend, dim) of each kernel that `forward` launches on a GPU.
        transform_parameters: the weights of the linear transforms between blocks.
    """

    is_shardable = True
    num_blocks = 0
    initial_std = INITIAL_STD
    default_learning_rate = 0.05
    gpu_kernels: tuple[tuple[str, int], ...] = ()
    transform_parameters: tuple[nn.Parameter, ...] = ()

    def __init__(self, num_users: int, num_items: int, dim: int) -> None:
        super().__init__()
        self.output_dim = dim
        self.user_embedding, self.item_embedding = (
            nn.Embedding.from_pretrained(torch.empty(row_count, dim, device="cpu"), freeze=False)
            for row_count in (num_users, num_items)
        )

    def forward(self) -> tuple[Tensor, Tensor]:
        return self.user_embedding.weight, self.item_embedding.weight


class GraphEncoder(CascadeGCN):
    """A `CascadeGCN` with its own embeddings and the attributes of `EmbeddingEncoder`."""

    user_embedding: nn.Embedding
    item_embedding: nn.Embedding

    is_shardable = False
    # Higher than without a graph: propagation averages rows, which shrinks outputs and gradients.
    initial_std = 0.1
    default_learning_rate = 0.2

    def __init__(self, data: Any, **options: Any) -> None:
        with torch.device("cpu"):  # not torch's default device; the model moves it to its own
            super().__init__(data, **options)

    @property
    def num_blocks(self) -> int:
        return len(self.layers)

    @property
    def output_dim(self) -> int:
        return self.dim * self.num_blocks if self.aggregate == "concat" else self.dim

    @property
    def gpu_kernels(self) -> tuple[tuple[str, int], ...]:
        return (("cuda", self.dim),)

    @property
    def transform_parameters(self) -> tuple[nn.Parameter, ...]:
        parameters = (self.user_transforms, self.item_transforms)
        return tuple(parameter for parameter in parameters if parameter is not None)


Encoder = EmbeddingEncoder | GraphEncoder
