"""The base class of the trainable models: parameter declarations, one step and one epoch."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastmb.distributed import Communicator
from fastmb.models.cuda_graph import CUDAGraphRunner
from fastmb.models.optimizer import FusedOptimizer, OptimizerName
from fastmb.ops import backends
from fastmb.ops.pairs import Pairs

RowAxis = Literal["user", "item"]
WARM_START_EPOCH_DIVISOR = 4
# Each weight starts this fraction of the way from its initial value to its old one. Epochs
# therefore cannot accumulate over many warm starts, which would overfit the vectors and drive
# CHCF's bounds to 0. The key is `Settings.history`: a plain model overfits sooner.
WARM_START_RETENTION = {True: 0.8, False: 0.55}


class ParameterSpec(NamedTuple):
    """How a model trains one parameter.

    `row_axis` is "user" or "item" if dimension 0 is indexed by users or items, and None otherwise.
    A warm start matches such rows by id, and a sharded model splits the "item" rows across ranks.
    """

    parameter: Tensor
    row_axis: RowAxis | None
    learning_rate: float


class Model(nn.Module):
    """A subclass sets `batch_size`, calls `declare_parameters`, and defines `loss` and `vectors`.

    In a process group, a model with `is_sharded` holds only its rank's item rows. Any other model
    is replicated: each rank takes a shard of each batch, and the gradients are all-reduced. All
    ranks draw the same random numbers, so the result equals a single process's up to rounding.

    Attributes:
        users: (num_training_users,) indices of the users that an epoch iterates over.
        row_axes: the `row_axis` of each parameter and optimizer moment, by state key.
    """

    max_epochs = 200
    default_epochs = 60  # used if the validation set is too small for early stopping
    validation_interval = 5  # in epochs

    is_sharded = False

    optimizer: FusedOptimizer
    batch_size: int

    def __init__(self, pairs: Pairs, seed: int, communicator: Communicator) -> None:
        super().__init__()
        self.pairs, self.seed, self.communicator = pairs, seed, communicator
        self.users = torch.arange(len(pairs), device=pairs.device)
        self.generator = torch.Generator(pairs.device)
        self.row_axes: dict[str, RowAxis | None] = {}
        self._graph_runner: CUDAGraphRunner | None = None
        self._seed_generator(0)

    def declare_parameters(self, algorithm: OptimizerName, specs: Iterable[ParameterSpec]) -> None:
        """Build `optimizer` and `row_axes` from `specs`, which must cover every parameter."""
        specs_by_id = {id(spec.parameter): spec for spec in specs}
        learning_rates = {}
        for name, parameter in self.named_parameters():
            if (spec := specs_by_id.get(id(parameter))) is None:
                raise ValueError(f"specs has no ParameterSpec for parameter {name!r}")
            learning_rates[name], self.row_axes[name] = spec.learning_rate, spec.row_axis
        self.optimizer = FusedOptimizer(algorithm, self, learning_rates)
        for name, moment_keys in self.optimizer.moment_keys.items():
            self.row_axes |= dict.fromkeys(moment_keys, self.row_axes[name])

    def loss(self, users: Tensor) -> Tensor:
        """Return the scalar loss of the batch `users`, (B,) user indices."""
        raise NotImplementedError

    def vectors(self) -> tuple[Tensor, Tensor]:
        """Return (num_users, d) and (num_items, d) vectors whose dot product ranks items for the
        target behavior."""
        raise NotImplementedError

    def run_pretraining(self, *, is_warm_start: bool = False) -> None:
        """Hook that runs before epoch 1, unless the fit is resumed."""

    def step(self, users: Tensor) -> Tensor:
        """Train on the batch `users` and return its loss, without synchronizing with a GPU."""
        with torch.enable_grad():
            loss = self.loss(users)
            loss.backward()
        if self.communicator.group is not None and not self.is_sharded:
            for parameter in self.parameters():
                if parameter.grad is not None:
                    self.communicator.all_reduce_sum(parameter.grad)
        self.optimizer.step()
        return loss.detach()

    def enable_cuda_graph(self, *kernels: tuple[str, int]) -> None:
        """Run `step` as a CUDA graph if the device supports every (backend, dim) in `kernels`.

        The reference backend synchronizes with the device, so it cannot be captured.
        """
        device = self.pairs.device
        if device.type == "cuda" and self.communicator.group is None:
            with torch.cuda.device(device):
                probes = [(backend, torch.empty(0, dim, device=device)) for backend, dim in kernels]
                if all(
                    backends.choose("auto", probe, torch.float32, backend) == backend
                    for backend, probe in probes
                ):
                    self._graph_runner = CUDAGraphRunner(self.generator)

    def train_epoch(self, epoch: int) -> float:
        """Run one pass over `users` and return the mean loss per step. `epoch` is 1-based."""
        self._seed_generator(epoch)
        order = torch.randperm(len(self.users), generator=self.generator, device=self.users.device)
        total_loss = torch.zeros((), dtype=torch.float32, device=order.device)
        batches = self.users[order].tensor_split(max(1, -(-len(order) // self.batch_size)))
        for users in batches:
            total_loss += (
                self._graph_runner.run(self.step, users) if self._graph_runner else self.step(users)
            )
        if not self.is_sharded:
            self.communicator.all_reduce_sum(total_loss)
        if not total_loss.isfinite():
            raise FloatingPointError(
                f"the loss is {total_loss.item()} in epoch {epoch}; lower the learning rate"
            )
        return total_loss.item() / len(batches)

    def gather_state(self, local_state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `local_state` with its item shards all-gathered. All ranks must call this.

        The keys are those of `state_dict()` or `optimizer.state`.
        """
        return {
            key: self.communicator.all_gather_rows(tensor, self.pairs.num_items)
            if self._is_item_shard(key)
            else tensor
            for key, tensor in local_state.items()
        }

    def load_full_state(
        self, local_state: dict[str, Tensor], full_state: dict[str, Tensor]
    ) -> None:
        """Copy this rank's part of `full_state` into `local_state`: `gather_state` inverted."""
        for key, tensor in local_state.items():
            source = full_state[key]
            tensor.copy_(
                self.communicator.shard_rows(source) if self._is_item_shard(key) else source
            )

    def _is_item_shard(self, key: str) -> bool:
        return self.is_sharded and self.row_axes.get(key) == "item"

    def _seed_generator(self, epoch: int) -> None:
        # Seeded from (seed, epoch) only, so that a resumed fit draws the same random numbers.
        self.generator.manual_seed(
            int(np.random.SeedSequence([self.seed, epoch]).generate_state(1)[0])
        )
