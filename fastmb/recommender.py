"""`Recommender`: the public facade, which validates arguments and delegates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from fastmb.data import holdout
from fastmb.data.interactions import Interactions
from fastmb.distributed import Communicator
from fastmb.evaluation import evaluator
from fastmb.evaluation.evaluator import CUTOFFS
from fastmb.evaluation.report import Report
from fastmb.inference import export, model_file, serving
from fastmb.inference.filters import ItemFilter
from fastmb.inference.fitted_model import FittedModel
from fastmb.inference.fresh_events import FreshEvents
from fastmb.models.registry import check_settings, reset_unused_settings
from fastmb.settings import Exclude, ModelName, Settings
from fastmb.storage.files import PathLike
from fastmb.training.pipeline import run_fit
from fastmb.training.trainer import EpochRecord


class Vectors(NamedTuple):
    """(n,) external ids and their (n, d) float32 vectors."""

    ids: np.ndarray
    vectors: np.ndarray


class Recommender:
    """Trains a model, evaluates it and serves it::

        rec = Recommender().fit(read_events("events.csv"))
        rec.recommend(["alice", "bob"], k=10)
        rec.save("shop.model")

    Args:
        model: "gmf-chcf", "mf-chcf", "lightgcn-chcf", "mb-cgcn" or "cascade-chcf".
        device: the device for training and serving; by default CUDA if it is available.
        settings: any other field of `fastmb.Settings`, such as `history`, `seed` or `epochs`.

    Attributes:
        report: after `fit(data, evaluate=True)`, the accuracy on held-out purchases.
        curve: after `fit`, each epoch's loss, time and validation NDCG@50.
        notes: after `fit`, which second stage it selected and what a warm start did to the data.
    """

    def __init__(
        self,
        model: ModelName = "gmf-chcf",
        *,
        device: torch.device | str | None = None,
        **settings: Any,
    ) -> None:
        setting_names = [spec.name for spec in fields(Settings)]
        if unknown_names := settings.keys() - setting_names:
            raise TypeError(
                f"unknown setting {min(unknown_names)!r}; expected one of "
                f"{', '.join(setting_names)}"
            )
        self.settings, self.device = Settings(model=model, **settings), _resolve_device(device)
        check_settings(self.settings)
        self.notes: list[str] = []
        self.report: Report | None = None
        self.curve: list[EpochRecord] = []
        self._fitted: FittedModel | None = None

    def fit(
        self,
        data: Interactions,
        *,
        evaluate: bool = False,
        from_model: "Recommender | PathLike | None" = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        keep_checkpoint: bool = False,
        progress: bool | Callable[[EpochRecord], None] = True,
        group: Any = None,
    ) -> "Recommender":
        """Select the number of epochs and the second stage on held-out purchases, then train on
        all of `data`.

        Args:
            evaluate: also hold out test purchases first, and set `report`.
            from_model: warm-start from this model, for a quarter of its epochs. If `data`
                repeats much of that model's events, it replaces them; else it is added to them.
            checkpoint: the file to which the training state is saved periodically.
            resume: resume from `checkpoint`, if that file exists.
            keep_checkpoint: do not delete `checkpoint` when the fit ends, so that the caller can
                delete it after saving the model.
            progress: whether to show progress bars on a terminal, or a callback for each epoch.
            group: a process group whose ranks all make this call with the same data. Each rank
                ends with the full model.
        """
        if not isinstance(data, Interactions):
            raise TypeError(
                "data must be Interactions, from read_events or Interactions.from_matrices; "
                f"got {type(data).__name__}"
            )
        if not len(data.pairs.indices):
            raise ValueError("data has no events to train on")
        holdout.resolve_split(self.settings.split, data)
        if from_model is not None and not isinstance(from_model, Recommender):
            from_model = self.load(from_model, device="cpu")
        self._fitted, self.report, self.curve, self.notes = run_fit(
            self.settings,
            data,
            self.device,
            Communicator(group),
            evaluate=evaluate,
            source_model=None if from_model is None else from_model.fitted,
            checkpoint_path=checkpoint,
            resume=resume,
            keep_checkpoint=keep_checkpoint,
            progress=progress,
        )
        return self

    @property
    def fitted(self) -> FittedModel:
        """The result of `fit` or `load`."""
        if self._fitted is None:
            raise RuntimeError("this Recommender has not been fitted; call fit or load first")
        return self._fitted

    def evaluate(
        self, test: Interactions, *, cutoffs: Sequence[int] = CUTOFFS, group: Any = None
    ) -> Report:
        """Evaluate the model and the baselines on the purchases in `test`.

        `test` may be a full log: if it and the training data have timestamps, only events after
        the end of the training data are used.
        """
        if not isinstance(test, Interactions):
            raise TypeError(f"test must be Interactions; got {type(test).__name__}")
        return evaluator.evaluate_after_training(self.fitted, test, cutoffs, Communicator(group))

    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        exclude: Exclude = "bought",
        allow: Any = None,
        block: Any = None,
        events: Any = None,
        explain: bool = False,
    ) -> pd.DataFrame:
        """Return each user's top `k` items, by descending score. It is safe to call from threads.

        Args:
            users: one id or many; if None, every user of the model and of `events`.
            exclude: exclude the items that the user has "bought", has "touched", or "nothing".
            allow: recommend only these items. A mapping from users to items, or a table with the
                columns user and item, restricts only the users that it has.
            block: never recommend these items; per user likewise.
            events: events since training, in any form that `read_events` takes. They join their
                users' histories for this call.
            explain: add a column `reason`, such as "in cart" or "similar to sku-9".

        Returns:
            The columns user, item, rank (1-based), score and fallback. fallback is True for a user
            with no events, who gets popular items. A user has fewer than `k` rows if fewer items
            are eligible. With `events`, `attrs["skipped_events"]` counts those left out, by cause.
        """
        item_filter, fresh_events = self._read_filter(allow, block), self._read_events(events)
        frame = _concat_frames(
            serving.iter_recommendations(
                self.fitted, users, k, exclude, item_filter, fresh_events, explain
            )
        )
        if fresh_events is not None:
            frame.attrs["skipped_events"] = fresh_events.skipped_counts
        return frame

    def recommend_to_file(
        self,
        path: PathLike,
        users: Any = None,
        k: int = 10,
        *,
        exclude: Exclude = "bought",
        allow: Any = None,
        block: Any = None,
        events: Any = None,
        explain: bool = False,
    ) -> int:
        """Stream `recommend` to a .csv, .parquet or .jsonl file, and return the row count."""
        item_filter, fresh_events = self._read_filter(allow, block), self._read_events(events)
        frames = serving.iter_recommendations(
            self.fitted, users, k, exclude, item_filter, fresh_events, explain
        )
        return export.export_frames(frames, path).row_count

    def score(self, users: Any, items: Any, *, events: Any = None) -> np.ndarray:
        """Return the float32 score of each aligned (user, item) pair, as in `recommend`.

        A single user or item is repeated. An unknown item gives NaN, and so does an unknown user
        who has no `events`.
        """
        return serving.compute_scores(self.fitted, users, items, self._read_events(events))

    def similar_items(
        self, items: Any = None, k: int = 10, *, allow: Any = None, block: Any = None
    ) -> pd.DataFrame:
        """Return each item's `k` nearest neighbors by cosine similarity, among the items in `allow`
        and not in `block`, in the columns item, similar_item, rank and score."""
        item_filter = self._read_filter(allow, block)
        return _concat_frames(serving.iter_similar_items(self.fitted, items, k, item_filter))

    def user_vectors(self) -> Vectors:
        """Return ids and (num_users, d) vectors. Dot products with `item_vectors` are the model's
        scores, before the second stage."""
        return Vectors(
            self.fitted.users.ids.copy(), self.fitted.ranker.user_vectors.cpu().numpy().copy()
        )

    def item_vectors(self) -> Vectors:
        """Return ids and (num_items, d) vectors, for an inner-product index."""
        return Vectors(
            self.fitted.items.ids.copy(), self.fitted.ranker.item_vectors.cpu().numpy().copy()
        )

    def save(self, path: PathLike) -> None:
        """Write one safetensors file atomically: a failure leaves an existing `path` unchanged."""
        model_file.save_model(self.fitted, path)

    @classmethod
    def load(cls, path: PathLike, *, device: torch.device | str | None = None) -> "Recommender":
        """Load a file written by `save` onto `device`."""
        recommender = cls(device=device)
        recommender._fitted = model_file.load_model(path, recommender.device)
        recommender.settings = reset_unused_settings(recommender._fitted.settings)
        return recommender

    def _read_filter(self, allow: Any, block: Any) -> ItemFilter:
        return ItemFilter(self.fitted.items, allow, block)

    def _read_events(self, events: Any) -> FreshEvents | None:
        is_absent = events is None or (isinstance(events, list | tuple) and not events)
        return None if is_absent else FreshEvents(self.fitted, events)

    def __repr__(self) -> str:
        if self._fitted is None:
            return f"Recommender({self.settings.model!r}, not fitted)"
        num_users, num_items = self._fitted.ranker.pairs.shape
        return f"Recommender({self.settings.model!r}, {num_users:,} users, {num_items:,} items)"


def _concat_frames(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    first_frame, *other_frames = frames
    return (
        pd.concat([first_frame, *other_frames], ignore_index=True) if other_frames else first_frame
    )


def _resolve_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"device {device!r} cannot be used: {str(error).splitlines()[0]}"
        ) from None
