"""MB-CGCN: the cascade encoder trained with the BPR loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastmb.distributed import Communicator
from fastmb.models.base import Model, ParameterSpec
from fastmb.models.encoders import GraphEncoder
from fastmb.models.pretraining import pretrain
from fastmb.models.sampling import BPRSampler
from fastmb.ops.pairs import Pairs
from fastmb.settings import Settings

WEIGHT_DECAY = 1e-4
LEARNING_RATE = 1e-3  # from a random initialization
FINE_TUNING_LEARNING_RATE = 3e-4  # after pretraining


def bpr_loss(user_emb: Tensor, positive_emb: Tensor, negative_emb: Tensor) -> Tensor:
    """Return the mean BPR loss of a batch. Each argument is (B, d)."""
    margins = (user_emb * (negative_emb - positive_emb)).sum(1)
    return F.softplus(margins).sum() / max(len(user_emb), 1)


class MBCGCN(Model):
    """With one behavior this is LightGCN; with no layers and no transforms it is MF-BPR."""

    def __init__(
        self, encoder: GraphEncoder, pairs: Pairs, settings: Settings, communicator: Communicator
    ) -> None:
        super().__init__(pairs, settings.seed, communicator)
        self.encoder = encoder.to(pairs.device, torch.float32)
        self.uses_pretraining = settings.pretrain
        encoder.reset_parameters(self.generator)
        self.sampler = BPRSampler(pairs.only(-1))
        self.users, self.batch_size = self.sampler.users, settings.batch_size or 2048
        learning_rate = settings.learning_rate
        if learning_rate is None:
            learning_rate = FINE_TUNING_LEARNING_RATE if self.uses_pretraining else LEARNING_RATE
        specs = [
            ParameterSpec(encoder.user_embedding.weight, "user", learning_rate),
            ParameterSpec(encoder.item_embedding.weight, "item", learning_rate),
            *(
                ParameterSpec(weight, None, learning_rate)
                for weight in encoder.transform_parameters
            ),
        ]
        self.declare_parameters("adam", specs)
        self.enable_cuda_graph(*encoder.gpu_kernels)
        if self.uses_pretraining:
            self.validation_interval, self.default_epochs = 1, 2

    def run_pretraining(self) -> None:
        if self.uses_pretraining:
            pretrain(self.encoder, seed=self.seed, group=self.communicator.group)

    def loss(self, users: Tensor) -> Tensor:
        encoder, communicator = self.encoder, self.communicator
        global_batch_size = max(len(users), 1)
        sampled_items = self.sampler(users, self.generator)
        users = communicator.shard_rows(users)
        items = torch.cat([communicator.shard_rows(indices) for indices in sampled_items])

        def select_batch_rows(user_emb: Tensor, item_emb: Tensor) -> list[Tensor]:
            return [F.embedding(users, user_emb), *F.embedding(items, item_emb).tensor_split(2)]

        input_rows = select_batch_rows(encoder.user_embedding.weight, encoder.item_embedding.weight)
        # Every rank adds this term, and the ranks' losses are summed.
        transform_penalty = (
            sum(weight.square().sum() for weight in encoder.transform_parameters)
            / communicator.world_size
        )
        l2_penalty = torch.cat(input_rows).square().sum() + transform_penalty
        ranking_loss = bpr_loss(*select_batch_rows(*encoder())) * len(users)
        return (ranking_loss + WEIGHT_DECAY / 2 * l2_penalty) / global_batch_size

    def vectors(self) -> tuple[Tensor, Tensor]:
        return self.encoder()
