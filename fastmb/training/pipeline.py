"""A fit from start to end. Each stage trains a new model:

1. "validation": hold out purchases, select the number of epochs, and select the second stage.
2. "test", with `evaluate=True`: train without the test purchases, and evaluate on them.
3. "final": train on all the data.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fastmb.data.holdout import split_holdout
from fastmb.data.ids import IdIndex
from fastmb.data.interactions import Interactions
from fastmb.distributed import Communicator
from fastmb.evaluation import evaluator
from fastmb.evaluation.metrics import (
    HeldOutPairs,
    compute_dot_product_ranks,
    compute_user_metrics,
    index_held_out_pairs,
)
from fastmb.evaluation.report import Report
from fastmb.inference.catalog import Catalog
from fastmb.inference.fitted_model import FittedModel
from fastmb.inference.history import History
from fastmb.inference.ranker import Ranker
from fastmb.inference.second_stage import SecondStage
from fastmb.inference.stored_scores import store_scores
from fastmb.models.base import Model
from fastmb.models.registry import build_model, check_settings
from fastmb.settings import Settings
from fastmb.storage.files import PathLike
from fastmb.training import cost
from fastmb.training.checkpoint import Checkpoint, compute_fingerprint
from fastmb.training.progress import show_progress
from fastmb.training.second_stage import select_second_stage
from fastmb.training.trainer import EpochCallback, EpochRecord, Trainer
from fastmb.training.warm_start import WarmStart, get_warm_start_epochs, prepare_warm_start

MIN_RULE_SAMPLES = 10  # with fewer held-out purchases, there is no validation stage
MIN_VALIDATION_SAMPLES = 200  # with fewer, noise dominates the NDCG of early stopping
MAX_VALIDATION_SAMPLES = 10_000
MAX_SECOND_STAGE_USERS = 50_000  # of a random split
VALIDATION_CUTOFF = 50  # NDCG@50 has a lower relative variance than NDCG@10


class TrainingPlan(NamedTuple):
    """The result of the validation stage. `epochs=None` selects the model's default."""

    epochs: int | None
    second_stage: SecondStage | None


class FitResult(NamedTuple):
    """The final model, the test report (None unless `evaluate`), every stage's epochs, and
    messages for the user."""

    fitted: FittedModel
    report: Report | None
    curve: list[EpochRecord]
    notes: list[str]


def run_fit(
    settings: Settings,
    data: Interactions,
    device: torch.device,
    communicator: Communicator,
    *,
    evaluate: bool,
    source_model: FittedModel | None,
    checkpoint_path: PathLike | None,
    resume: bool,
    keep_checkpoint: bool,
    progress: bool | EpochCallback,
) -> FitResult:
    """Check that the fit can run, set up its checkpoint and progress output, and run its stages.

    `Recommender.fit` documents the options. All ranks of `communicator` must call this.
    """
    warm_start = prepare_warm_start(source_model, settings, data) if source_model else None
    data = warm_start.data if warm_start else data
    check_settings(settings, len(data.behaviors))
    cost.check_memory(settings, data, device, communicator.world_size)

    fingerprint = ""
    if checkpoint_path or communicator.group:
        fingerprint = compute_fingerprint(data, settings, evaluate, source_model=source_model)
    if communicator.broadcast_object(fingerprint) != fingerprint:
        raise ValueError(
            f"the data, settings or from_model of rank {communicator.rank} differ from rank 0's"
        )
    checkpoint = Checkpoint(checkpoint_path, fingerprint, resume, communicator)

    with contextlib.ExitStack() as stack:
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        on_epoch = progress if callable(progress) else None
        if progress is True and communicator.rank == 0:
            stage_settings, stage_count = _predict_stages(settings, evaluate, warm_start)
            cost_estimate = cost.format_cost_estimate(
                stage_settings, data, device, communicator.world_size, stage_count
            )
            on_epoch = stack.enter_context(show_progress(cost_estimate))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        pipeline = TrainingPipeline(settings, device, communicator, Trainer(checkpoint, on_epoch))
        result = pipeline.run_stages(data, evaluate, warm_start)
    if not keep_checkpoint:
        checkpoint.delete_file()
    return result


@dataclass
class TrainingPipeline:
    """The stages of one fit. `curve` accumulates their epoch records."""

    settings: Settings
    device: torch.device
    communicator: Communicator
    trainer: Trainer
    curve: list[EpochRecord] = field(default_factory=list)

    def run_stages(
        self, data: Interactions, evaluate: bool, warm_start: WarmStart | None
    ) -> FitResult:
        """Select a plan, evaluate it on a test split if `evaluate`, and train on all of `data`."""
        plan, report = None, None
        if warm_start is not None:
            if warm_start.new_data_fraction is not None:
                plan = TrainingPlan(warm_start.source.epochs, warm_start.source.second_stage)
            if evaluate:
                report = Report(
                    notes=["No metrics: the warm-start model was trained on the test purchases."]
                )
        elif evaluate:
            train, test = split_holdout(data, self.settings.split, self.settings.seed)
            if len(train.pairs.indices) and len(test.pairs.indices):
                plan = self.select_plan(train)
                report = evaluator.evaluate_model(
                    self.run_stage("test", train, plan), test, evaluator.CUTOFFS, self.communicator
                )
            else:
                report = Report(notes=["No metrics: there are too few purchases to hold any out."])
        fitted = self.run_stage("final", data, plan or self.select_plan(data), warm_start)
        notes = [warm_start.note] if warm_start else []
        return FitResult(fitted, report, self.curve, notes + fitted.describe_second_stage())

    def select_plan(self, data: Interactions) -> TrainingPlan:
        """Run the validation stage: split `data`, train with early stopping, and select the second
        stage. If too few purchases can be held out, return the default plan without training."""
        settings, default_stage = self.settings, SecondStage.get_default(data.log is not None)
        default_plan = TrainingPlan(settings.epochs, default_stage if settings.history else None)
        if not _needs_validation(settings):
            return default_plan
        max_users = MAX_SECOND_STAGE_USERS if settings.history else MAX_VALIDATION_SAMPLES
        train, validation = split_holdout(data, settings.split, settings.seed + 1, max_users)
        if not len(train.pairs.indices):
            return default_plan
        pairs = train.pairs.to(self.device)
        held_out = index_held_out_pairs(
            validation, IdIndex(train.user_ids), IdIndex(train.item_ids), pairs
        )
        held_out = held_out.select_rows(held_out.item >= 0)
        new_purchases = held_out.select_rows(~held_out.is_repeat_purchase(pairs))
        stops_early = not settings.epochs and len(new_purchases.user) >= MIN_VALIDATION_SAMPLES
        if not stops_early and not (settings.history and len(held_out.user) >= MIN_RULE_SAMPLES):
            return default_plan

        model = build_model(settings, train, self.device, self.communicator)
        validate = _make_validator(model, new_purchases, settings.history) if stops_early else None
        epochs = model.max_epochs if stops_early else settings.epochs or model.default_epochs
        result = self.trainer.train("validation", model, epochs, validate=validate)
        self.curve += result.curve
        if not settings.history:
            return TrainingPlan(result.best_epoch, None)

        del model, validate  # frees the optimizer's state
        checkpoint, stage = self.trainer.checkpoint, None
        if saved_stage := checkpoint.restore_stage("second stage"):
            return TrainingPlan(result.best_epoch, SecondStage.deserialize(*saved_stage))
        if self.communicator.rank == 0:
            catalog = Catalog(result.item_vectors, History.from_interactions(train))
            stage = select_second_stage(catalog, result.user_vectors, held_out, settings.seed)
        shared_stage: SecondStage = self.communicator.broadcast_object(stage)
        checkpoint.update_stage("second stage", *shared_stage.serialize(), get_state=dict)
        return TrainingPlan(result.best_epoch, shared_stage)

    def run_stage(
        self,
        stage: str,
        data: Interactions,
        plan: TrainingPlan,
        warm_start: WarmStart | None = None,
    ) -> FittedModel:
        """Train a new model on `data` according to `plan`, from any `warm_start`."""
        model = build_model(self.settings, data, self.device, self.communicator)
        epochs = planned_epochs = plan.epochs or model.default_epochs
        initialize, new_data_fraction = None, 0.0
        if warm_start is not None:
            initialize = functools.partial(warm_start.initialize, model)
            epochs = get_warm_start_epochs(self.settings, planned_epochs)
            if self.settings.epochs:  # it is this run's count, not that of a fresh fit
                planned_epochs = warm_start.source.epochs
            new_data_fraction = warm_start.new_data_fraction or 0.0
        result = self.trainer.train(stage, model, epochs, initialize=initialize)
        self.curve += result.curve
        catalog = Catalog(result.item_vectors, History.from_interactions(data))
        if plan.second_stage is not None:
            catalog = replace(catalog, exponents=plan.second_stage.exponents)
        fitted = FittedModel(
            self.settings,
            IdIndex(data.user_ids),
            IdIndex(data.item_ids),
            catalog,
            Ranker(result.user_vectors, result.item_vectors, model.pairs),
            plan.second_stage,
            planned_epochs,
            {key: tensor.cpu() for key, tensor in model.gather_state(model.state_dict()).items()},
            new_data_fraction,
        )
        del model, initialize  # frees the optimizer's state
        return fitted if plan.second_stage is None else store_scores(fitted, self.communicator)


def _needs_validation(settings: Settings) -> bool:
    return settings.epochs is None or settings.history


def _predict_stages(
    settings: Settings, evaluate: bool, warm_start: WarmStart | None
) -> tuple[Settings, int]:
    """Return `settings` with the epochs per stage, if known, and the maximum number of stages."""
    if warm_start is None:
        return settings, _needs_validation(settings) + bool(evaluate) + 1
    if warm_start.new_data_fraction is None and _needs_validation(settings):
        return settings, 2
    return replace(settings, epochs=get_warm_start_epochs(settings, warm_start.source.epochs)), 1


def _make_validator(
    model: Model, held_out: HeldOutPairs, has_history: bool
) -> Callable[[Tensor, Tensor], float]:
    """Return a function from (user_vectors, item_vectors) to the mean NDCG on `held_out`.

    The second stage remembers touched items, so if `has_history` only untouched ones are ranked.
    """
    excluded_pairs, is_untouched = model.pairs.only(-1), held_out.entry < 0
    if has_history and is_untouched.sum() >= MIN_VALIDATION_SAMPLES:
        excluded_pairs, held_out = model.pairs, held_out.select_rows(is_untouched)
    stride = -(-len(held_out.user) // MAX_VALIDATION_SAMPLES)
    held_out = held_out.select_rows(torch.arange(0, len(held_out.user), stride))

    def compute_ndcg(user_vectors: Tensor, item_vectors: Tensor) -> float:
        ranks = compute_dot_product_ranks(
            user_vectors, item_vectors, held_out, excluded_pairs, model.communicator
        )
        return compute_user_metrics(ranks, held_out.user, VALIDATION_CUTOFF)["ndcg"].mean().item()

    return compute_ndcg
