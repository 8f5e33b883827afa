"""The definition of each named model, and its construction from `Settings`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch

from fastmb.data.interactions import Interactions
from fastmb.distributed import SINGLE_PROCESS, Communicator
from fastmb.errors import OptionError
from fastmb.models.base import Model
from fastmb.models.chcf import CHCFModel
from fastmb.models.encoders import EmbeddingEncoder, Encoder, GraphEncoder
from fastmb.models.mb_cgcn import MBCGCN
from fastmb.settings import MAX_DIM, ModelName, Settings

_CHCF_SETTINGS = (
    "dropout",
    "alpha",
    "negative_weight",
    "behavior_weights",
    "penalty",
    "hinge",
    "bounds",
)
_GRAPH_SETTINGS = {
    "none": (),
    "merged": ("layers",),
    "per_behavior": ("layers", "transform", "aggregate"),
}


class ModelSpec(NamedTuple):
    """The definition of a named model.

    Attributes:
        factory: called with (encoder, pairs, settings, communicator).
        graph_layout: the encoder has no graph, one graph of all behaviors, or one per behavior.
        factory_settings: the model-specific fields of `Settings` that `factory` reads.
        get_default_layers: maps the number of graphs to the default of `Settings.layers`.
    """

    factory: Callable[..., Model]
    graph_layout: Literal["none", "merged", "per_behavior"]
    factory_settings: tuple[str, ...] = _CHCF_SETTINGS
    get_default_layers: Callable[[int], tuple[int, ...]] = lambda num_graphs: (1,) * num_graphs


def _get_mb_cgcn_layers(num_graphs: int) -> tuple[int, ...]:
    return (2, *[4] * (num_graphs - 2), 3)[-num_graphs:]


MODEL_SPECS: dict[ModelName, ModelSpec] = {
    "gmf-chcf": ModelSpec(partial(CHCFModel, has_head=True), "none"),
    "mf-chcf": ModelSpec(partial(CHCFModel, has_head=False), "none"),
    "lightgcn-chcf": ModelSpec(partial(CHCFModel, has_head=True), "merged"),
    "mb-cgcn": ModelSpec(MBCGCN, "per_behavior", ("pretrain",), _get_mb_cgcn_layers),
    "cascade-chcf": ModelSpec(partial(CHCFModel, has_head=True), "per_behavior"),
}


def check_settings(settings: Settings, num_behaviors: int | None = None) -> None:
    """Raise ValueError if `settings.model` would ignore a setting, or could not rank its output.

    The checks that depend on the data run only if `num_behaviors` is given.
    """
    effective_settings = reset_unused_settings(settings)
    for name, value in vars(settings).items():
        if value != getattr(effective_settings, name):
            models = [model for model in MODEL_SPECS if name in _get_specific_settings(model)]
            raise OptionError(
                f"{settings.model} does not use {name}; got {name}={value!r}",
                f"remove `{name}`, or set `model` to one of {', '.join(models)}",
            )
    if num_behaviors is None:
        return
    num_graphs = len(get_layer_counts(settings, num_behaviors))
    if settings.aggregate == "concat" and (output_dim := settings.dim * num_graphs) > MAX_DIM:
        raise OptionError(
            f"concatenating {num_graphs} blocks of dim={settings.dim} gives vectors of dimension "
            f"{output_dim}, but ranking supports at most {MAX_DIM}",
            f"set `dim` to at most {MAX_DIM // num_graphs}, or use `aggregate=sum`",
        )


def reset_unused_settings(settings: Settings) -> Settings:
    """Return `settings` with the default of every field that `settings.model` does not use."""
    specific_names = {name for model in MODEL_SPECS for name in _get_specific_settings(model)}
    unused_names = specific_names.difference(_get_specific_settings(settings.model))
    return replace(settings, **{name: getattr(Settings, name) for name in unused_names})


def _get_specific_settings(model: ModelName) -> tuple[str, ...]:
    spec = MODEL_SPECS[model]
    return *spec.factory_settings, *_GRAPH_SETTINGS[spec.graph_layout]


def get_layer_counts(settings: Settings, num_behaviors: int) -> tuple[int, ...]:
    """Return the number of propagation layers of each graph; empty if the model has no graph."""
    spec = MODEL_SPECS[settings.model]
    if spec.graph_layout == "none":
        return ()
    num_graphs = 1 if spec.graph_layout == "merged" else num_behaviors
    layers = settings.layers or spec.get_default_layers(num_graphs)
    if len(layers) not in (1, num_graphs):
        raise ValueError(
            f"layers must have one value, or one per graph ({num_graphs}); got {layers}"
        )
    return layers * (num_graphs // len(layers))


def build_model(
    settings: Settings,
    data: Interactions,
    device: torch.device,
    communicator: Communicator = SINGLE_PROCESS,
) -> Model:
    """Build the untrained `settings.model` on `device`, preserving torch's global RNG state."""
    encoder = _build_encoder(settings, data, communicator)
    return MODEL_SPECS[settings.model].factory(
        encoder, data.pairs.to(device), settings, communicator
    )


def _build_encoder(settings: Settings, data: Interactions, communicator: Communicator) -> Encoder:
    graph_layout = MODEL_SPECS[settings.model].graph_layout
    if graph_layout == "none":
        num_local_items = len(range(communicator.rank, data.num_items, communicator.world_size))
        return EmbeddingEncoder(data.num_users, num_local_items, settings.dim)
    matrices = [data[behavior] for behavior in data.behaviors]
    with torch.random.fork_rng(devices=[]):
        return GraphEncoder(
            [sum(matrices[1:], matrices[0])] if graph_layout == "merged" else matrices,
            dim=settings.dim,
            layers=get_layer_counts(settings, len(data.behaviors)),
            transform=settings.transform,
            aggregate=settings.aggregate,
        )
