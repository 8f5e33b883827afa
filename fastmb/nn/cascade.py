"""`CascadeGCN`: the MB-CGCN encoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastmb.ops import backends, checks, numerics
from fastmb.ops.cascade import cascade
from fastmb.ops.executor import cast_pair
from fastmb.ops.graph import BipartiteGraph
from fastmb.ops.graph_checks import cast_embeddings, check_graph, restore_dtypes
from fastmb.ops.layers import COMBINE_MODES
from fastmb.ops.propagate import propagate
from fastmb.settings import AGGREGATES, MAX_DIM

INITIAL_STD = 0.01


class CascadeGCN(nn.Module):
    """A chain of LightGCNs, one per behaviour, each feeding the next through a linear transform::

        for k, graph in enumerate(graphs):
            users, items = propagate(graph, users, items, layers=layers[k])
            blocks.append((users, items))
            users, items = users @ user_transforms[k], items @ item_transforms[k]

    It learns little from a random start: call `fastmb.pretrain` on it first.

    Args:
        data: `Interactions`, or a list with one sparse matrix, edge index or `BipartiteGraph` per
            behaviour, in the order of the cascade.
        dim: the embedding dimension.
        layers: the layer count of every block, or of each; 0 passes its input through.
        transform: whether to apply linear transforms between the blocks.
        aggregate: the output is the blocks' "sum", the "last" block, or their "concat".
        combine: a block is the "mean", the "sum" or the "last" of its layers.
        embeddings: if False the module has no layer-0 embeddings, and each call must pass them.
        num_users, num_items: required with edge indices.
        backend: as for `propagate`.

    Attributes:
        user_embedding, item_embedding: `nn.Embedding`s, or None.
        user_transforms, item_transforms: (K − 1, dim, dim), applied as x @ W, or None. With one
            behaviour they are empty buffers, and every `transform` and `aggregate` gives LightGCN.
    """

    user_transforms: Any
    item_transforms: Any

    def __init__(
        self,
        data: Any,
        *,
        dim: int = 64,
        layers: int | Sequence[int] = 3,
        transform: bool = True,
        aggregate: str = "sum",
        combine: str = "mean",
        embeddings: bool = True,
        num_users: int | None = None,
        num_items: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if checks.check_integer("dim", dim, minimum=1) > MAX_DIM:
            raise ValueError(f"dim must be at most {MAX_DIM}; got {dim}")
        checks.check_choice("aggregate", aggregate, AGGREGATES)
        checks.check_choice("combine", combine, COMBINE_MODES)
        backends.check_backend_name(backend, "cuda")
        self.dim, self.aggregate, self.combine, self.backend = dim, aggregate, combine, backend

        graphs = _build_graphs(data, num_users, num_items)
        self.graphs: Any = nn.ModuleList(graphs)
        self.num_users, self.num_items = graphs[0].num_users, graphs[0].num_items
        layer_counts = layers if isinstance(layers, Sequence) else [layers] * len(graphs)
        self.layers = tuple(
            checks.check_integer("layers", layer_count, minimum=0) for layer_count in layer_counts
        )
        if len(self.layers) != len(graphs):
            raise ValueError(
                f"layers must be an integer or have length {len(graphs)}, one per behaviour; "
                f"got {layers}"
            )

        self.user_embedding = nn.Embedding(self.num_users, dim) if embeddings else None
        self.item_embedding = nn.Embedding(self.num_items, dim) if embeddings else None
        shape = (len(graphs) - 1, dim, dim)
        for name in ("user_transforms", "item_transforms"):
            if transform and len(graphs) == 1:
                # An empty parameter gets no gradient, which DistributedDataParallel rejects.
                self.register_buffer(name, torch.empty(shape))
            else:
                setattr(self, name, nn.Parameter(torch.empty(shape)) if transform else None)
        self.reset_parameters()

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=INITIAL_STD, generator=generator)

    def forward(
        self,
        user_emb: Tensor | None = None,
        item_emb: Tensor | None = None,
        *,
        edge_weights: Sequence[Tensor | None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Compute the embeddings of all users and items.

        Args:
            user_emb: (num_users, dim) layer-0 embeddings to use in place of the module's own.
            item_emb: (num_items, dim), likewise.
            edge_weights: for each behaviour, None or `propagate`'s (num_edges,) `edge_weight`.

        Returns:
            (num_users, D) and (num_items, D), with D = K × dim for "concat" and else dim.
        """
        users = self._get_input_embeddings("user_emb", user_emb, self.user_embedding)
        items = self._get_input_embeddings("item_emb", item_emb, self.item_embedding)
        if edge_weights is None:
            edge_weights = [None] * len(self.layers)
        elif len(edge_weights) != len(self.layers):
            raise ValueError(
                f"edge_weights must have length {len(self.layers)}, one per behaviour; "
                f"got {len(edge_weights)}"
            )
        if len(self.layers) == 1:
            return propagate(
                self.graphs[0],
                users,
                items,
                layers=self.layers[0],
                combine=self.combine,
                edge_weight=edge_weights[0],
                backend=self.backend,
            )

        checks.check_embeddings(users, items)
        dtype = numerics.get_compute_dtype(users, items)
        graph_arrays: list[Tensor] = []
        reverse_entries: list[Tensor | None] = []
        for graph, edge_weight in zip(self.graphs, edge_weights, strict=True):
            check_graph(graph, users, items, edge_weight)
            graph_arrays.extend(graph.get_arrays(dtype, edge_weight, self.backend))
            reverse_entries.append(graph.get_reverse_entries(edge_weight))
        blocks = cascade(
            *cast_embeddings(users, items),
            *self._get_transforms(users, dtype),
            graph_arrays,
            reverse_entries,
            list(self.layers),
            self.combine,
            self.aggregate == "sum",
            self.backend,
        )
        if self.aggregate == "concat":
            blocks = torch.cat(blocks[::2], 1), torch.cat(blocks[1::2], 1)
        return restore_dtypes((blocks[-2], blocks[-1]), users, items)

    def _get_input_embeddings(
        self, name: str, argument: Tensor | None, embedding: nn.Embedding | None
    ) -> Tensor:
        if argument is None:
            if embedding is None:
                raise TypeError(
                    f"{name} is required: this CascadeGCN was built with embeddings=False"
                )
            return embedding.weight
        checks.check_matrix(name, argument)
        if argument.shape[1] != self.dim:
            raise ValueError(f"{name} has dim {argument.shape[1]}, expected {self.dim}")
        return argument

    def _get_transforms(self, users: Tensor, dtype: torch.dtype) -> tuple[Tensor | None, ...]:
        """The transforms as `dtype`, validated against `users`, since the kernels do not."""
        user_transforms, item_transforms = self.user_transforms, self.item_transforms
        if user_transforms is None or item_transforms is None:
            return None, None
        shape = (len(self.layers) - 1, users.shape[1], users.shape[1])
        for name, transforms in (
            ("user_transforms", user_transforms),
            ("item_transforms", item_transforms),
        ):
            checks.check_device(name, transforms.device, users)
            if transforms.shape != shape:
                raise ValueError(f"{name} has shape {tuple(transforms.shape)}, expected {shape}")
        return cast_pair((user_transforms, item_transforms), dtype)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, layers={self.layers}, aggregate={self.aggregate!r}"


def _build_graphs(data: Any, num_users: int | None, num_items: int | None) -> list[BipartiteGraph]:
    sources = [data[name] for name in data.behaviors] if hasattr(data, "behaviors") else data
    if not isinstance(sources, list | tuple) or not sources:
        raise TypeError(
            "data must be Interactions, or a non-empty list of matrices or edge indices; "
            f"got {type(data).__name__}"
        )
    graphs = [
        source
        if isinstance(source, BipartiteGraph)
        else BipartiteGraph(source, num_users=num_users, num_items=num_items)
        for source in sources
    ]
    shapes = [(graph.num_users, graph.num_items) for graph in graphs]
    if len(set(shapes)) > 1:
        raise ValueError(f"data must have one shape for all behaviours; got {shapes}")
    return graphs
