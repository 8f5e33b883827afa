"""The models trained with the CHCF loss. They differ only in their encoder and head."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastmb.distributed import Communicator
from fastmb.models.base import WARM_START_RETENTION, Model, ParameterSpec, RowAxis
from fastmb.models.encoders import Encoder
from fastmb.models.spectral import align_embeddings, compute_spectral_embeddings
from fastmb.nn.cascade import INITIAL_STD
from fastmb.nn.chcf import CHCFLoss
from fastmb.ops.pairs import Pairs
from fastmb.settings import Settings

LEARNING_RATE = 0.05  # of the head and the bounds
TRANSFORM_LEARNING_RATE = 0.003
SPECTRAL_NORMS = (3.0, 1.5)  # of the users' and the items' initial embeddings


class CHCFModel(Model):
    """score = (head ⊙ normalize(dropout(user))) · item, clamped at 0, under `CHCFLoss`.

    Args:
        encoder: its parameters are initialized here. If it `is_shardable`, it holds only this
            rank's items.
        has_head: learn GMF's weight per dimension.
    """

    def __init__(
        self,
        encoder: Encoder,
        pairs: Pairs,
        settings: Settings,
        communicator: Communicator,
        *,
        has_head: bool,
    ) -> None:
        super().__init__(pairs, settings.seed, communicator)
        num_users, num_items = pairs.shape
        self.encoder, self.is_sharded = encoder, encoder.is_shardable
        self.local_pairs = (
            pairs.shard(communicator.rank, communicator.world_size)
            if self.is_sharded and communicator.group
            else pairs
        )
        # A plain model must memorize the touched items, which it does sooner from random vectors.
        self.is_spectral = settings.history and encoder.num_blocks == 0
        self.batch_size = get_batch_size(settings, num_users)
        density = max(len(pairs.indices), 1) / (num_users * num_items)
        if settings.history:
            alpha, dropout = get_defaults_with_history(density)
            self.max_epochs = self.default_epochs = get_epochs_with_history(encoder.num_blocks)
        else:
            purchase_density = max(len(pairs.only(-1).indices), 1) / (num_users * num_items)
            alpha, dropout = get_defaults_without_history(
                purchase_density, density * num_items, encoder.num_blocks
            )
        self.dropout = _value_or_default(settings.dropout, dropout)
        with pairs.device:
            self.criterion = CHCFLoss(
                num_users,
                self.local_pairs.num_items,
                pairs.num_behaviors,
                bounds=settings.bounds,
                sparse=self.is_sharded,
                group=communicator.group if self.is_sharded else None,
                alpha=_value_or_default(settings.alpha, alpha),
                negative_weight=_value_or_default(
                    settings.negative_weight, get_default_negative_weight(density)
                ),
                behavior_weights=settings.behavior_weights
                or get_default_behavior_weights(pairs.num_behaviors),
                penalty=settings.penalty,
                hinge=settings.hinge,
                clamp_scores=True,
            )
            self.head = nn.Parameter(torch.empty(encoder.output_dim)) if has_head else None
        self.to(pairs.device, torch.float32)
        self._initialize_parameters()
        learning_rate = _value_or_default(settings.learning_rate, encoder.default_learning_rate)
        self.declare_parameters("adagrad", self._build_parameter_specs(learning_rate))
        self.enable_cuda_graph(("triton", encoder.output_dim), *encoder.gpu_kernels)

    @torch.no_grad()
    def _initialize_parameters(self) -> None:
        # The order of these draws determines the weights that a seed gives.
        encoder, generator = self.encoder, self.generator
        if self.head is not None:
            limit = encoder.output_dim**-0.5
            self.head.uniform_(-limit, limit, generator=generator)
        for transform in encoder.transform_parameters:
            transform.normal_(std=INITIAL_STD, generator=generator)
        user_weight, item_weight = encoder.user_embedding.weight, encoder.item_embedding.weight
        user_weight.normal_(std=encoder.initial_std, generator=generator)
        # Every rank draws all item rows, so that the weights do not depend on world_size.
        item_rows = item_weight.new_empty(self.pairs.num_items, item_weight.shape[1])
        item_rows.normal_(std=encoder.initial_std, generator=generator)
        item_weight.copy_(self.communicator.shard_rows(item_rows) if self.is_sharded else item_rows)

    @torch.no_grad()
    def run_pretraining(self, *, is_warm_start: bool = False) -> None:
        """If `is_spectral`, add the spectral embeddings to the random ones. In a warm start, add
        1 - `WARM_START_RETENTION` times them, rotated to match the retained embeddings."""
        if not self.is_spectral:
            return
        encoder, communicator = self.encoder, self.communicator
        user_weight, item_shard = encoder.user_embedding.weight, encoder.item_embedding.weight
        item_weight = communicator.all_gather_rows(item_shard, self.pairs.num_items)
        user_emb, item_emb = compute_spectral_embeddings(self.pairs, item_weight)
        spectral_fraction = 1 - WARM_START_RETENTION[True] if is_warm_start else 1
        if is_warm_start:
            user_emb = align_embeddings(user_emb, user_weight)
            item_emb = align_embeddings(item_emb, item_weight)
        elif self.head is not None:
            self.head.fill_(1)
        user_weight.add_(user_emb, alpha=spectral_fraction * SPECTRAL_NORMS[0])
        item_shard.add_(
            communicator.shard_rows(item_emb), alpha=spectral_fraction * SPECTRAL_NORMS[1]
        )

    def _build_parameter_specs(self, embedding_learning_rate: float) -> list[ParameterSpec]:
        encoder, criterion = self.encoder, self.criterion
        candidates: list[tuple[Tensor | None, RowAxis | None, float]] = [
            (encoder.user_embedding.weight, "user", embedding_learning_rate),
            (encoder.item_embedding.weight, "item", embedding_learning_rate),
            *((weight, None, TRANSFORM_LEARNING_RATE) for weight in encoder.transform_parameters),
            (self.head, None, LEARNING_RATE),
            (criterion.user_bounds, "user", LEARNING_RATE),
            (criterion.item_bounds, "item", LEARNING_RATE),
        ]
        # The head may be None, and bounds that are not learned are buffers.
        return [
            ParameterSpec(tensor, row_axis, learning_rate)
            for tensor, row_axis, learning_rate in candidates
            if isinstance(tensor, nn.Parameter)
        ]

    def loss(self, users: Tensor) -> Tensor:
        user_emb, item_emb = self.encoder()
        shape = (len(users), user_emb.shape[1])
        keep_mask = user_emb.new_empty(shape).uniform_(generator=self.generator)
        keep_mask.ge_(self.dropout)
        if not self.is_sharded:
            users, keep_mask = map(self.communicator.shard_rows, (users, keep_mask))
        batch_emb = F.embedding(users, user_emb, sparse=self.is_sharded) * keep_mask
        return self.criterion(self._project_users(batch_emb), item_emb, self.local_pairs[users])

    def vectors(self) -> tuple[Tensor, Tensor]:
        user_emb, item_emb = self.encoder()
        item_emb = self.criterion.ranking_vectors(item_emb)
        if self.is_sharded:
            item_emb = self.communicator.all_gather_rows(item_emb, self.pairs.num_items)
        return self._project_users(user_emb), item_emb

    def _project_users(self, user_emb: Tensor) -> Tensor:
        """Return head ⊙ user / √(|user|² + 10⁻¹²), computed by torch's fused `rms_norm` kernel."""
        dim = user_emb.shape[1]
        head = user_emb.new_ones(dim) if self.head is None else self.head
        return F.rms_norm(user_emb, [dim], head * dim**-0.5, eps=1e-12 / dim)


def get_learned_bounds(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the learned bounds in a model's state dict, (rows, num_behaviors), by row axis."""
    keys = {"user": "criterion.user_bounds", "item": "criterion.item_bounds"}
    return {row_axis: weights[key] for row_axis, key in keys.items() if key in weights}


def get_batch_size(settings: Settings, num_users: int) -> int:
    """Return `settings.batch_size`, by default `num_users` / 12 clamped to [32, 1024]."""
    return settings.batch_size or min(max(num_users // 12, 32), 1024)


def get_epochs_with_history(num_blocks: int) -> int:
    """Return the epoch limit for `history=True`. More add little once the second stage has the
    walks too, and a model without graph blocks starts from spectral embeddings."""
    return 40 if num_blocks else 10


def get_defaults_without_history(
    purchase_density: float, mean_degree: float, num_blocks: int
) -> tuple[float, float]:
    """Return the default (alpha, dropout) for `history=False`.

    A higher `purchase_density` needs a wider margin between the bounds, so a lower alpha.
    Propagation smooths the embeddings, so it needs less dropout: a cascade does so in every block,
    and a single block the more, the higher the users' `mean_degree`.
    """
    dropout = {0: 0.25, 1: 0.25 * max(1 - mean_degree / 110, 0)}.get(num_blocks, 0.15)
    return min(max(1.25e-4 / purchase_density, 0.1), 0.25), dropout


def get_defaults_with_history(density: float) -> tuple[float, float]:
    """Return the default (alpha, dropout) for `history=True`.

    The second stage scores touched items better than a model that memorizes them, so the model is
    regularized more strongly, which improves its ranking of untouched items.
    """
    return min(max(0.5 + 0.1 * math.log(density / 2e-4), 0.5), 0.8), 0.5


def get_default_negative_weight(density: float) -> float:
    """Return the default weight: about 0.06 at `density` 0.0002, and 0.3 at 0.005."""
    return min(4 * math.sqrt(density), 1.0)


def get_default_behavior_weights(num_behaviors: int) -> list[float]:
    """Return the default weights, which sum to 1. The behavior before the target, usually the
    cart, has 4 times the weight of each other behavior."""
    weights = [4.0 if index == num_behaviors - 2 else 1.0 for index in range(num_behaviors)]
    return [weight / sum(weights) for weight in weights]


def _value_or_default(value: float | None, default: float) -> float:
    return default if value is None else value
