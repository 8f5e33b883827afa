import copy

import pytest
import torch
from torch import nn

from fastmb.kernels.arguments import AdagradUpdate
from fastmb.models.optimizer import FusedOptimizer
from fastmb.ops import backends


@pytest.mark.parametrize(
    ("algorithm", "sparse"), [("adagrad", True), ("adagrad", False), ("adam", False)]
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_optimizer_step_matches_torch_optim(algorithm, sparse, device):
    expected = nn.Embedding(10, 3, device=device)
    actual = copy.deepcopy(expected)
    actual.sparse = sparse
    optimizer = FusedOptimizer(algorithm, actual, {"weight": 0.1})
    torch_optimizer = {
        "adagrad": torch.optim.Adagrad(expected.parameters(), 0.1, initial_accumulator_value=1e-8),
        "adam": torch.optim.Adam(expected.parameters(), 0.1),
    }[algorithm]
    for _ in range(5):
        rows = torch.randperm(10, device=device)[:4]
        torch_optimizer.zero_grad()
        for embedding, current_optimizer in ((actual, optimizer), (expected, torch_optimizer)):
            embedding(rows).sin().sum().backward()
            current_optimizer.step()
    torch.testing.assert_close(actual.weight, expected.weight)


def test_triton_adagrad_updates_dense_and_sparse_parameters(triton_backend):
    device, updates, expected = triton_backend.device, [], []
    for shape, row_count in [((700, 3), None), ((5,), None), ((90, 50), 30), ((4, 2), 0)]:
        value, second_moment, grad = torch.rand(3, *shape, device=device)
        rows = None
        if row_count is not None:
            rows, unselected = torch.randperm(shape[0], device=device).tensor_split([row_count])
            grad[unselected] = 0
        expected_moment = second_moment + grad**2
        expected.append((value - 0.1 * grad / (expected_moment.sqrt() + 1e-3), expected_moment))
        updates.append(
            AdagradUpdate(value, second_moment, grad if rows is None else grad[rows], rows, 0.1)
        )
    backends.load_triton_kernels("adagrad").apply_adagrad(updates, 1e-3)
    torch.testing.assert_close([tuple(update[:2]) for update in updates], expected)
