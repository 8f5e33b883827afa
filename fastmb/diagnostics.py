"""Compares each kernel backend with the reference backend."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fastmb.ops import backends
from fastmb.ops.chcf import chcf_loss
from fastmb.ops.edge_softmax import edge_softmax
from fastmb.ops.graph import BipartiteGraph
from fastmb.ops.pairs import Pairs
from fastmb.ops.propagate import propagate
from fastmb.ops.ranking import rank_of, top_k
from fastmb.ops.softmax import softmax_loss
from fastmb.ops.spmm import edge_dot, spmm

MAX_RELATIVE_ERROR = 1e-4
SCORE_OPS = ["chcf_loss", "softmax_loss", "top_k", "rank_of"]
GRAPH_OPS = ["propagate", "spmm", "edge_dot", "edge_softmax"]


class BackendStatus(NamedTuple):
    """The result of one backend's check. `detail` is the measured error or the failure's cause."""

    backend: str
    status: Literal["ok", "unavailable", "FAILED"]
    detail: str


def get_instruction_set() -> str:
    """Return the instruction set of the "cpp" backend, or the reason that it is unavailable."""
    return backends.get_unavailable_reason("cpp") or backends.get_instruction_sets()[0]


def check_backends() -> list[BackendStatus]:
    """Run each backend's ops on small inputs and compare the outputs with the reference's."""
    statuses = [
        _check_backend(backend, "cpu", [*SCORE_OPS, *GRAPH_OPS])
        for backend in backends.CPU_BACKENDS
    ]
    statuses.append(_check_backend("triton", "cuda", SCORE_OPS))
    return [*statuses, _check_backend("cuda", "cuda", GRAPH_OPS)]


def _check_backend(backend: str, device: str, op_names: list[str]) -> BackendStatus:
    if device == "cuda" and not torch.cuda.is_available():
        return BackendStatus(backend, "unavailable", "there is no CUDA device")
    if reason := backends.get_unavailable_reason(backend, torch.device(device)):
        return BackendStatus(backend, "unavailable", reason)
    max_error, ops = 0.0, _build_test_ops(device)
    for name in op_names:
        try:
            outputs = zip(ops[name](backend), ops[name]("reference"), strict=True)
            errors = [
                (actual - expected).abs().max() / expected.abs().max()
                for actual, expected in outputs
            ]
            error = torch.stack(errors).max().item()
        except Exception as exception:
            return BackendStatus(backend, "FAILED", f"{name}: {exception}")
        if not error <= MAX_RELATIVE_ERROR:  # also true for NaN
            detail = f"relative error {error:.1e}, expected at most {MAX_RELATIVE_ERROR:.1e}"
            return BackendStatus(backend, "FAILED", f"{name}: {detail}")
        max_error = max(max_error, error)
    detail = f"{', '.join(op_names)}: maximum relative error {max_error:.1e}"
    return BackendStatus(backend, "ok", detail)


def _build_test_ops(device: str) -> dict[str, Callable[[str], list[Tensor]]]:
    """Map each op's name to a function from a backend name to the op's outputs on fixed inputs."""
    generator = torch.Generator().manual_seed(0)
    observed = [(torch.rand(150, 700, generator=generator) < 0.02).to_sparse() for _ in range(2)]
    pairs, graph = Pairs.from_matrices(observed).to(device), BipartiteGraph(observed[0]).to(device)
    # Multiples of 1/8 give exact float32 scores, so all backends must agree on ties and hinges.
    inputs = [
        (torch.randint(low, 9, shape, generator=generator) / 8).to(device).requires_grad_()
        for low, shape in ((-8, (150, 24)), (-8, (700, 24)), (4, (150, 2)), (4, (700, 2)))
    ]
    user_emb, item_emb, user_bounds, item_bounds = inputs
    targets = torch.arange(150, device=device)
    nodes = torch.cat([user_emb, item_emb])
    scores = graph.values.mul(100).sin().requires_grad_()

    def run_edge_softmax(backend: str) -> list[Tensor]:
        probabilities = edge_softmax(graph, scores, backend=backend)
        return [probabilities, *torch.autograd.grad(probabilities, scores, scores)]

    def run_chcf_loss(backend: str) -> list[Tensor]:
        loss = chcf_loss(
            user_emb, item_emb, user_bounds, item_bounds, pairs, alpha=4, backend=backend
        )
        return [loss, *torch.autograd.grad(loss, inputs)]

    def run_softmax_loss(backend: str) -> list[Tensor]:
        loss = softmax_loss(user_emb, item_emb, targets, temperature=0.5, backend=backend)
        return [loss, *torch.autograd.grad(loss, inputs[:2])]

    return {
        "chcf_loss": run_chcf_loss,
        "softmax_loss": run_softmax_loss,
        "top_k": lambda backend: list(
            top_k(user_emb, item_emb, 10, exclude=pairs, backend=backend)
        ),
        "rank_of": lambda backend: [
            rank_of(user_emb, item_emb, targets, exclude=pairs, backend=backend)
        ],
        "propagate": lambda backend: list(propagate(graph, user_emb, item_emb, backend=backend)),
        "spmm": lambda backend: [spmm(graph, nodes, scores, backend=backend)],
        "edge_dot": lambda backend: [edge_dot(graph, nodes, nodes, backend=backend)],
        "edge_softmax": run_edge_softmax,
    }
