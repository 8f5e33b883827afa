"""The hyperparameters of a fit, shared by the library, the command line and the model file."""

import math
import numbers
import typing
from dataclasses import dataclass, field, fields
from typing import Any, Literal

ModelName = Literal["gmf-chcf", "mf-chcf", "lightgcn-chcf", "mb-cgcn", "cascade-chcf"]
Split = Literal["auto", "time", "random", "leave-one-out"]
Exclude = Literal["bought", "touched", "nothing"]
Penalty = Literal["square", "linear", "exp"]
Bounds = Literal["both", "user", "item"]
Aggregate = Literal["sum", "last", "concat"]

MAX_DIM = 1024
MODELS: tuple[str, ...] = typing.get_args(ModelName)
PENALTIES: tuple[str, ...] = typing.get_args(Penalty)
BOUNDS: tuple[str, ...] = typing.get_args(Bounds)
AGGREGATES: tuple[str, ...] = typing.get_args(Aggregate)


def _define_setting(
    default: Any, help_text: str, minimum: float = 0, exclusive_maximum: float = math.inf
) -> Any:
    return field(
        default=default, metadata={"help": help_text, "range": (minimum, exclusive_maximum)}
    )


@dataclass(frozen=True)
class Settings:
    """`Recommender`'s keyword arguments. None selects a default from the model and the data."""

    model: ModelName = _define_setting("gmf-chcf", "The model.")
    history: bool = _define_setting(True, "Rerank by the user's history and by item neighbors.")
    seed: int = _define_setting(0, "The random seed.", exclusive_maximum=2**63)
    split: Split = _define_setting(
        "auto", "The holdout method; auto is time if the data has timestamps."
    )
    dim: int = _define_setting(
        64, "The embedding dimension.", minimum=1, exclusive_maximum=MAX_DIM + 1
    )
    epochs: int | None = _define_setting(
        None, "The number of epochs; disables early stopping.", minimum=1
    )
    batch_size: int | None = _define_setting(None, "Users per step.", minimum=1)
    learning_rate: float | None = _define_setting(None, "The embeddings' learning rate.")
    dropout: float | None = _define_setting(
        None, "CHCF: the dropout probability of user embeddings.", exclusive_maximum=1
    )
    alpha: float | None = _define_setting(
        None, "CHCF: unobserved pairs score below this fraction of their bound."
    )
    negative_weight: float | None = _define_setting(None, "CHCF: the weight of an unobserved pair.")
    behavior_weights: tuple[float, ...] | None = _define_setting(
        None, "CHCF: one loss weight per behavior."
    )
    penalty: Penalty = _define_setting("square", "CHCF: the penalty function of a bound violation.")
    hinge: bool = _define_setting(True, "CHCF: penalize only scores that violate their bound.")
    bounds: Bounds = _define_setting("both", "CHCF: which bounds are learned.")
    layers: tuple[int, ...] | None = _define_setting(
        None, "Graphs: the number of layers, or one number per behavior."
    )
    transform: bool = _define_setting(True, "Cascades: linear transforms between the blocks.")
    aggregate: Aggregate = _define_setting("sum", "Cascades: how block outputs are combined.")
    pretrain: bool = _define_setting(True, "mb-cgcn: pretrain the layer-0 embeddings.")

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is not None or spec.default is not None:
                expected_type = unwrap_optional(spec.type)
                value = _validate_value(spec.name, value, expected_type, *spec.metadata["range"])
                object.__setattr__(self, spec.name, value)


def unwrap_optional(annotation: Any) -> Any:
    """Return `T` for the annotation `T | None`, and any other annotation unchanged."""
    type_args = typing.get_args(annotation)
    return type_args[0] if type(None) in type_args else annotation


def _validate_value(
    name: str, value: Any, expected_type: Any, minimum: float, exclusive_maximum: float
) -> Any:
    """Check `value` and return it as a built-in type, so that it is JSON-serializable."""
    type_args = typing.get_args(expected_type)
    if typing.get_origin(expected_type) is tuple:
        elements = [value] if isinstance(value, numbers.Number | str) else value
        return tuple(
            _validate_value(name, element, type_args[0], minimum, exclusive_maximum)
            for element in elements
        )
    if expected_type is bool or type_args:
        choices = type_args or (True, False)
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")
        return choices[choices.index(value)]
    number_type: Any = numbers.Integral if expected_type is int else numbers.Real
    is_number = isinstance(value, number_type) and not isinstance(value, bool)
    if not is_number or not minimum <= value < exclusive_maximum:
        upper_limit = f" and below {exclusive_maximum}" if exclusive_maximum < math.inf else ""
        type_name = "an integer" if expected_type is int else "a finite number"
        raise ValueError(
            f"{name} must be {type_name}, at least {minimum}{upper_limit}; got {value!r}"
        )
    return expected_type(value)
