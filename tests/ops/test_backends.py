"""The choice of backend: probes, fallbacks and their warnings."""

import warnings
from unittest import mock

import pytest
import torch

from fastmb import chcf_loss, top_k
from fastmb.ops import backends
from tests import reference
from tests.ops.inputs import make_loss_inputs
from tests.reference import assert_close, make_pairs


@pytest.fixture(autouse=True)
def reset_caches(monkeypatch):
    monkeypatch.setattr(backends, "_warned_causes", set())
    backends._probe_backend.cache_clear()
    yield
    backends._probe_backend.cache_clear()


def test_choose_unavailable_kernel_warns_once_and_raises_if_named(monkeypatch):
    reasons = (f"it was not built (attempt {attempt})" for attempt in range(9))
    monkeypatch.setattr(backends, "get_unavailable_reason", lambda *_: next(reasons))
    tensors, observed = make_loss_inputs()
    with warnings.catch_warnings(record=True, action="always") as caught:
        losses = [chcf_loss(*tensors, make_pairs(observed)) for _ in range(2)]
    assert sum("not built" in str(warning.message) for warning in caught) == 1
    assert_close(losses[1], reference.chcf_loss(*tensors, observed))
    with pytest.raises(RuntimeError, match="not built"):
        chcf_loss(*tensors, make_pairs(observed), backend="cpp")


def test_choose_named_kernel_with_float64_raises():
    tensors, observed = make_loss_inputs()
    with pytest.raises(RuntimeError, match="float64"):
        chcf_loss(*(tensor.double() for tensor in tensors), make_pairs(observed), backend="cpp")


def test_probe_retries_after_transient_error_and_caches_success(monkeypatch):
    probe = mock.Mock(side_effect=[OSError("No space left on device"), None])
    monkeypatch.setattr(backends, "load_triton_kernels", lambda _: mock.Mock(probe_compiler=probe))
    device = torch.device("cuda", 1)
    assert "No space left" in backends.get_unavailable_reason("triton", device)
    assert [backends.get_unavailable_reason("triton", device) for _ in range(2)] == [None, None]
    assert probe.call_args_list == [mock.call(device)] * 2


def test_probe_caches_import_error(monkeypatch):
    load = mock.Mock(side_effect=ImportError("No module named 'triton'"))
    monkeypatch.setattr(backends, "load_triton_kernels", load)
    assert all("cannot be imported" in backends.get_unavailable_reason("triton") for _ in range(2))
    assert load.call_count == 1


@pytest.mark.parametrize(
    ("capability", "dim", "message"), [((7, 5), 64, "8.0 or later"), ((9, 0), 257, "up to 256")]
)
def test_choose_unsupported_gpu_input_warns_once(monkeypatch, capability, dim, message):
    monkeypatch.setattr(backends, "_get_capability", lambda _: capability)
    tensor = mock.Mock(is_cuda=True, shape=(1, dim))
    with pytest.warns(RuntimeWarning, match=message) as caught:
        chosen = [backends.choose("auto", tensor, torch.float32, "triton") for _ in range(2)]
    assert chosen == ["reference"] * 2
    assert len(caught) == 1


@pytest.mark.gpu
def test_top_k_dim_above_triton_limit_uses_reference():
    users, items = (torch.randint(-3, 4, (count, 300), device="cuda").float() for count in (3, 50))
    with pytest.warns(RuntimeWarning, match="up to 256"):
        indices = top_k(users, items, 5)[1]
    assert torch.equal(indices, reference.top_k(users, items, 5, users.new_zeros(()).bool())[1])
