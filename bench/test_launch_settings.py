"""The Triton kernels' launch settings, each against the default, as replayed CUDA graphs.

A ratio below 1 means that the setting should replace the one in `get_launch_config`.
"""

from unittest import mock

import pytest

from bench.datasets import NAMES
from bench.utils import assert_close, make_forward_backward, sample_targets
from fastmb import chcf_loss, chcf_loss_from_scores, rank_of, top_k
from fastmb.ops.backends import load_triton_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.long]

LOSS_CHANGES = [
    *({"programs_per_multiprocessor": count} for count in (0.75, 1.5, 2, 4)),
    {"num_stages": 3},
    {"block_n": 32},
    {"block_n": 32, "max_registers": 168, "programs_per_multiprocessor": 1.5},
    {"max_registers": 168, "programs_per_multiprocessor": 1.5},
]
SCORES_CHANGES = [
    {"programs_per_multiprocessor": 8},
    {"num_stages": 1},
    {"num_stages": 3},
    {"block_m": 16},
    {"max_registers": 128},
    {"block_m": 16, "max_registers": 96, "programs_per_multiprocessor": 10},
    {"block_m": 64, "num_warps": 8},
    {"block_m": 64, "block_n": 32},
    {"block_n": 32},
    {"block_m": 16, "block_n": 32, "num_warps": 1, "programs_per_multiprocessor": 16},
    {"num_warps": 8},
]
RANKING_CHANGES = [
    *({"programs_per_multiprocessor": count} for count in (2, 8)),
    *({"rescore_warps": count} for count in (1, 2, 8)),
    {"block_m": 64},
    {"block_m": 64, "programs_per_multiprocessor": 8},
    {"block_m": 64, "block_n": 128},
    {"num_warps": 8},
    {"num_warps": 8, "block_n": 128},
    {"num_stages": 2},
    {"num_stages": 4},
]


def format_change(change):
    return ",".join(f"{name}={value}" for name, value in change.items())


def compare_setting(compare, title, module_name, change, function):
    module = load_triton_kernels(module_name)
    get_default_config = module.get_launch_config

    def get_changed_config(*args):
        return get_default_config(*args)._replace(**change)

    def run_changed():
        clear_plans = load_triton_kernels("plan").clear_plans
        clear_plans()
        with mock.patch.object(module, "get_launch_config", get_changed_config):
            results = function()
        clear_plans()
        return results

    assert_close(run_changed(), function(), 1e-5)
    compare.time_replayed(title, function, {format_change(change): run_changed}, rounds=3)


# `change` varies slowest, so the tests that share compiled kernels tend to share an xdist worker.
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("change", LOSS_CHANGES, ids=format_change)
def test_chcf_loss_launch_setting_time(compare, load_dataset, change, name):
    tensors, positives, options = load_dataset(name).capture_loss_inputs(1024)
    function = make_forward_backward(lambda: chcf_loss(*tensors, positives, **options), tensors)
    compare_setting(compare, f"chcf_loss, {name}", "chcf", change, function)


@pytest.mark.parametrize("change", SCORES_CHANGES, ids=format_change)
def test_chcf_loss_from_scores_launch_setting_time(compare, load_dataset, change):
    (user_emb, item_emb, *bounds), positives, options = load_dataset("taobao").capture_loss_inputs(
        1024
    )
    tensors = [(user_emb @ item_emb.T).detach().requires_grad_(), *bounds]
    function = make_forward_backward(
        lambda: chcf_loss_from_scores(*tensors, positives, **options), tensors
    )
    compare_setting(compare, "chcf_loss_from_scores, taobao", "chcf", change, function)


@pytest.fixture(scope="module")
def ranking_functions(load_dataset):
    user_emb, item_emb, purchases = load_dataset("taobao").get_ranking_inputs(4096)
    targets = sample_targets(user_emb, item_emb, purchases)
    return {
        "top_k, k = 10": lambda: top_k(user_emb, item_emb, 10, exclude=purchases)[1:],
        "top_k, k = 100": lambda: top_k(user_emb, item_emb, 100, exclude=purchases)[1:],
        "top_k, one user": lambda: top_k(user_emb[:1], item_emb, 10, exclude=purchases[:1])[1:],
        "rank_of": lambda: [rank_of(user_emb, item_emb, targets, exclude=purchases)],
    }


@pytest.mark.parametrize("title", ["top_k, k = 10", "top_k, k = 100", "top_k, one user", "rank_of"])
@pytest.mark.parametrize("change", RANKING_CHANGES, ids=format_change)
def test_ranking_launch_setting_time(compare, ranking_functions, change, title):
    compare_setting(compare, title, "ranking", change, ranking_functions[title])
