"""Warm start: which of the plan and the weights of `from_model` a fit reuses."""

from typing import NamedTuple

import torch

from fastmb.data.interactions import Interactions
from fastmb.inference.fitted_model import FittedModel
from fastmb.models.base import WARM_START_EPOCH_DIVISOR, WARM_START_RETENTION, Model
from fastmb.models.registry import reset_unused_settings
from fastmb.settings import Settings
from fastmb.training.event_merge import merge_events

REQUIRED_EQUAL_SETTINGS = ("model", "history", "dim", "bounds", "layers", "transform", "aggregate")
MAX_NEW_DATA_FRACTION = 0.25  # from this fraction of new pairs, validation runs again


class WarmStart(NamedTuple):
    """The old model, the data to train on, and a message that says how they were combined.

    `new_data_fraction` is that of `FittedModel`, or None if the validation stage is due.
    """

    source: FittedModel
    data: Interactions
    new_data_fraction: float | None
    note: str

    def initialize(self, model: Model) -> None:
        """Move the weights of `model`, built for `data`, towards those of `source`.

        User and item rows are matched by id. The rows of new ids keep their initial values.
        """
        source_indices = {
            "user": self.source.users.get_indices(self.data.user_ids),
            "item": self.source.items.get_indices(self.data.item_ids),
        }
        retention = WARM_START_RETENTION[self.source.settings.history]
        weights = model.gather_state(model.state_dict())
        for key, initial_weight in weights.items():
            source_weight = self.source.weights[key].to(initial_weight.device)
            if row_axis := model.row_axes.get(key):
                rows = torch.from_numpy(source_indices[row_axis]).to(initial_weight.device)
                source_weight = source_weight[rows].where(rows[:, None] >= 0, initial_weight)
            weights[key] = initial_weight.lerp(source_weight, retention)
        model.load_full_state(model.state_dict(), weights)
        model.run_pretraining(is_warm_start=True)


def prepare_warm_start(source: FittedModel, settings: Settings, data: Interactions) -> WarmStart:
    """Merge `data` with the events of `source`, and decide whether validation is due.

    Raises:
        ValueError: `source` cannot initialize a fit with `settings` on `data`.
    """
    source_settings = reset_unused_settings(source.settings)
    for name in REQUIRED_EQUAL_SETTINGS:
        actual, expected = getattr(settings, name), getattr(source_settings, name)
        if actual != expected:
            raise ValueError(f"from_model has {name}={expected!r}; got {name}={actual!r}")
    merged, fraction = merge_events(source, data), source.new_data_fraction
    # A version 1 file lacks the times of most events, so it can be validated only once its events
    # are replaced, or once enough later ones can be held out.
    if fraction is not None or merged.is_appended:
        fraction = (fraction or 0.0) + merged.new_pair_fraction
    # A rule was selected on few purchases, so one more day of them can overturn it.
    stage = source.second_stage
    has_selected_rule = stage is not None and stage.is_validated and stage.trees is None
    is_due = fraction is None or fraction >= MAX_NEW_DATA_FRACTION or has_selected_rule
    return WarmStart(source, merged.data, None if is_due else fraction, merged.note)


def get_warm_start_epochs(settings: Settings, planned_epochs: int) -> int:
    """Return `settings.epochs`, by default a fraction of a fresh fit's `planned_epochs`."""
    return settings.epochs or -(-planned_epochs // WARM_START_EPOCH_DIVISOR)
