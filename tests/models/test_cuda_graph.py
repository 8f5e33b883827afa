from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastmb import Settings
from fastmb.models.registry import build_model
from fastmb.settings import MODELS
from tests.factories import make_small_dataset
from tests.reference import assert_close


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_cuda_graph_epoch_matches_eager(name):
    settings = Settings(model=name, dim=32, batch_size=70)
    graph_model, eager_model = (
        build_model(settings, make_small_dataset(), torch.device("cuda")) for _ in range(2)
    )
    eager_model._graph_runner = None
    for epoch in (1, 2):
        assert graph_model.train_epoch(epoch) == pytest.approx(
            eager_model.train_epoch(epoch), rel=1e-4
        )
    assert any(graph_model._graph_runner.graphs.values())
    for actual, expected in zip(graph_model.vectors(), eager_model.vectors(), strict=True):
        assert_close(actual, expected, 1e-3)


@pytest.mark.gpu
def test_capture_with_cuda_call_from_other_thread_succeeds():
    model = build_model(Settings(dim=32, batch_size=70), make_small_dataset(), torch.device("cuda"))
    stream = torch.cuda.Stream()

    def allocate_in_other_thread(*_):
        def allocate_tensor():
            with torch.cuda.stream(stream):
                return torch.ones(2**24 * (1 + len(totals)), device="cuda").sum().item()

        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as pool:
                totals.append(pool.submit(allocate_tensor).result())

    totals = []
    model.criterion.register_forward_pre_hook(allocate_in_other_thread)
    assert model.train_epoch(1) > 0
    assert totals[0] == 2**24


@pytest.mark.gpu
def test_gmf_step_launch_count_is_at_most_25():
    model = build_model(
        Settings(model="gmf-chcf", batch_size=70), make_small_dataset(), torch.device("cuda")
    )
    users = model.users[:70]
    for _ in range(2):
        model._graph_runner.run(model.step, users)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model._graph_runner.run(model.step, users)
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert "chcf_kernel" in launches
    assert len(launches) <= 25, launches


@pytest.mark.parametrize("name", MODELS)
def test_step_uses_no_synchronizing_op(name):
    sync_ops = []

    class SyncDetector(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
                is_synchronizing = (
                    op is not torch.ops.aten.index.Tensor or args[1][0].dtype == torch.bool
                )
                sync_ops.extend([op] * is_synchronizing)
            return op(*args, **kwargs or {})

    model = build_model(Settings(model=name, dim=8), make_small_dataset(), torch.device("cpu"))
    with SyncDetector():
        model.step(model.users[:50])
    assert sync_ops == []
