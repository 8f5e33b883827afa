"""Adagrad and Adam on fused kernels. A sparse gradient updates only its own rows."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam

from fastmb.kernels.arguments import AdagradUpdate
from fastmb.ops import backends

# The functional forms are used because constructing a `torch.optim.Optimizer` imports Dynamo,
# which takes longer than a small fit.

OptimizerName = Literal["adagrad", "adam"]

ADAGRAD_EPS = 1e-10
ADAGRAD_INITIAL_ACCUMULATOR = 1e-8


class FusedOptimizer:
    """Updates the parameters of `module`. A sparse gradient must have no duplicate rows.

    Attributes:
        learning_rates: the learning rate of each parameter, by name.
        state: each parameter's step count and moments.
        moment_keys: for each parameter, the keys in `state` of the tensors that have its shape:
            the second moment and, for Adam, the first.
    """

    def __init__(
        self, algorithm: OptimizerName, module: nn.Module, learning_rates: dict[str, float]
    ) -> None:
        self.algorithm, self.learning_rates = algorithm, learning_rates
        self.parameters = {name: module.get_parameter(name) for name in learning_rates}
        initial_moments = (
            {"second_moment": ADAGRAD_INITIAL_ACCUMULATOR}
            if algorithm == "adagrad"
            else {"second_moment": 0.0, "first_moment": 0.0}
        )
        self.state: dict[str, Tensor] = {}
        self.moment_keys: dict[str, list[str]] = {}
        for name, parameter in self.parameters.items():
            moments = {
                f"{name}.{moment_name}": torch.full_like(parameter, initial_value)
                for moment_name, initial_value in initial_moments.items()
            }
            self.state |= {f"{name}.step_count": parameter.new_zeros(()), **moments}
            self.moment_keys[name] = list(moments)

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients and set them to None."""
        triton_updates = []
        for name, parameter in self.parameters.items():
            grad, parameter.grad = parameter.grad, None
            if grad is None:
                continue
            tensors = [parameter, *(self.state[key] for key in self.moment_keys[name])]
            rows, grad = (grad._indices()[0], grad._values()) if grad.is_sparse else (None, grad)
            grad = grad.contiguous()
            if self.algorithm == "adagrad" and _can_use_triton(parameter):
                update = AdagradUpdate(
                    parameter, tensors[1], grad, rows, float(self.learning_rates[name])
                )
                triton_updates.append(update)
            elif rows is None:
                self._apply_update(name, grad, *tensors)
            else:
                selections = [tensor.index_select(0, rows) for tensor in tensors]
                self._apply_update(name, grad, *selections)
                for tensor, selection in zip(tensors, selections, strict=True):
                    tensor.index_copy_(0, rows, selection)
        if triton_updates:
            with torch.cuda.device_of(triton_updates[0].value):
                backends.load_triton_kernels("adagrad").apply_adagrad(triton_updates, ADAGRAD_EPS)

    def _apply_update(self, name: str, grad: Tensor, values: Tensor, *moments: Tensor) -> None:
        step_counts, second_moments = [self.state[f"{name}.step_count"]], [moments[0]]
        kwargs: dict = {
            "lr": self.learning_rates[name],
            "weight_decay": 0,
            "maximize": False,
            "fused": True,
        }
        if self.algorithm == "adagrad":
            kwargs |= {"lr_decay": 0, "eps": ADAGRAD_EPS}
            adagrad([values], [grad], second_moments, step_counts, **kwargs)
        else:
            kwargs |= {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}
            adam([values], [grad], [moments[1]], second_moments, [], step_counts, **kwargs)


def _can_use_triton(parameter: Tensor) -> bool:
    return (
        parameter.is_cuda
        and parameter.dtype == torch.float32
        and not backends.get_unavailable_reason("triton", parameter.device)
    )
