"""Launch plans, on a recording kernel. The interpreter never reaches their cached launches."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

plans = pytest.importorskip("fastmb.kernels.plan")


class RecordingKernel:
    arg_names = ("rows_ptr", "scratch_ptr", "optional_ptr", "size", "BLOCK")

    def __init__(self):
        self.launches = []

    def __getitem__(self, grid):
        def launch(*args, **options):
            args = [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args]
            self.launches.append((grid, args, options))
            return self

        return launch


@pytest.fixture
def kernel(monkeypatch):
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda _: 77))
    monkeypatch.setattr(plans.triton.runtime, "driver", driver)
    return RecordingKernel()


def test_plan_cached_launch_repeats_arguments_with_new_addresses(kernel):
    @plans.cache_plans
    def launch(plan, buffers, size):
        table, optional = buffers
        for first_row in (0, 3):
            plan.release_buffers()
            plan.allocate(5)
            scratch = plan.allocate(7, dtype=torch.int64)
            rows = table.slice_rows(first_row, 3)
            plan.add_launch(
                kernel, rows.shape[:1], rows, scratch, optional, size, BLOCK=8, num_warps=2
            )
        plan.add_launch(kernel, (0,), table, scratch, optional, size, BLOCK=8)

    for options in ({"enable_fp_fusion": True, "num_warps": 2}, {"stream": 77}):
        table, workspace = torch.empty(5, 4), torch.empty(512, dtype=torch.uint8)
        with mock.patch.object(torch, "empty", return_value=workspace) as allocate:
            launch((table, None), 9)
        assert allocate.call_args.args == (512,)
        assert kernel.launches[-2:] == [
            ((len(rows), 1, 1), [rows.data_ptr(), workspace.data_ptr() + 256, None, 9, 8], options)
            for rows in table.split(3)
        ]


def test_plan_is_rebuilt_for_new_shape_dtype_alignment_or_setting(kernel):
    build = mock.Mock()
    launch, table = plans.cache_plans(build), torch.empty(9)
    calls = [(table[:4], 1), (table[:5], 1), (table[:4].int(), 1), (table[1:5], 1), (table[:4], 2)]
    for tensor, setting in [*calls, *calls, (table[4:8], 1)]:
        launch([tensor], setting)
    assert build.call_count == len(calls)
