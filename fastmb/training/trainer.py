"""The epoch loop, with early stopping and checkpointing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastmb.models.base import Model
from fastmb.storage.tensor_file import add_prefix, extract_prefix
from fastmb.training.checkpoint import Checkpoint

MAX_VALIDATIONS_WITHOUT_IMPROVEMENT = 6
MIN_IMPROVEMENT_RATIO = 1.002  # of the validation NDCG to the best so far


class EpochRecord(NamedTuple):
    """One epoch of one stage.

    `epochs` is the stage's epoch limit and `seconds` its elapsed time. `ndcg` is the validation
    NDCG, or None if the epoch was not validated.
    """

    stage: str
    epoch: int
    epochs: int
    seconds: float
    loss: float
    ndcg: float | None


EpochCallback = Callable[[EpochRecord], None]


class TrainingResult(NamedTuple):
    """The vectors after `best_epoch`, which is the last epoch if there was no validation."""

    user_vectors: Tensor
    item_vectors: Tensor
    best_epoch: int
    curve: list[EpochRecord]


@dataclass(frozen=True)
class Trainer:
    """Trains one model per stage. After each epoch it updates `checkpoint` and calls `on_epoch`."""

    checkpoint: Checkpoint
    on_epoch: EpochCallback | None = None

    def train(
        self,
        stage: str,
        model: Model,
        epochs: int,
        *,
        initialize: Callable[[], None] | None = None,
        validate: Callable[[Tensor, Tensor], float] | None = None,
    ) -> TrainingResult:
        """Train for `epochs`, or until `validate(user_vectors, item_vectors)` stops improving.

        `initialize` replaces `model.run_pretraining`. Neither runs if `stage` is restored from the
        checkpoint.
        """
        start_time = time.perf_counter()
        local_state = model.state_dict() | model.optimizer.state
        curve: list[EpochRecord] = []
        best_vectors: dict[str, Tensor] = {}
        if saved_stage := self.checkpoint.restore_stage(stage):
            saved_records, saved_tensors = saved_stage
            curve = [EpochRecord(*record) for record in saved_records]
            best_vectors = extract_prefix("best", saved_tensors)
            start_time -= curve[-1].seconds
            if full_state := extract_prefix("state", saved_tensors):
                model.load_full_state(local_state, full_state)
        else:
            (initialize or model.run_pretraining)()

        max_epochs_since_best = MAX_VALIDATIONS_WITHOUT_IMPROVEMENT * model.validation_interval
        while len(curve) < epochs and len(curve) - _find_best_epoch(curve) < max_epochs_since_best:
            epoch, ndcg = len(curve) + 1, None
            loss = model.train_epoch(epoch)
            needs_vectors = epoch == epochs or (validate and epoch % model.validation_interval == 0)
            if needs_vectors:
                with torch.no_grad():
                    user_vectors, item_vectors = (
                        vectors.detach().clone() for vectors in model.vectors()
                    )
                ndcg = validate(user_vectors, item_vectors) if validate else None
            elapsed_seconds = time.perf_counter() - start_time
            curve.append(EpochRecord(stage, epoch, epochs, elapsed_seconds, loss, ndcg))
            if needs_vectors and _find_best_epoch(curve) == epoch:
                best_vectors = {"users": user_vectors, "items": item_vectors}
            self.checkpoint.update_stage(
                stage,
                curve,
                add_prefix("best", best_vectors),
                lambda: model.gather_state(local_state),
            )
            if self.on_epoch is not None:
                self.on_epoch(curve[-1])
        user_vectors, item_vectors = (
            best_vectors[key].to(model.pairs.device) for key in ("users", "items")
        )
        return TrainingResult(user_vectors, item_vectors, _find_best_epoch(curve), curve)


def _find_best_epoch(curve: list[EpochRecord]) -> int:
    """Return the last epoch that improved the validation NDCG, or else the last epoch."""
    best_epoch, best_ndcg = len(curve), -1.0
    for record in curve:
        if record.ndcg is not None and record.ndcg > best_ndcg * MIN_IMPROVEMENT_RATIO:
            best_epoch, best_ndcg = record.epoch, record.ndcg
    return best_epoch
