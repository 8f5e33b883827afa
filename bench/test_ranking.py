"""`top_k`, `rank_of`, and `recommend` against the kernel inside it."""

import functools
import importlib.util

import numpy as np
import pytest
import scipy.sparse
import torch

from bench import torch_ops
from bench.timing import select_fastest
from bench.utils import assert_close, sample_targets, warn_skipped_baseline
from fastmb import rank_of, top_k

NUM_USERS, K = 2048, 100
CHUNK_SIZES = (32, 64, 128, 256, 512)


@pytest.fixture
def ranking_inputs(load_dataset, device):
    if device.type != "cpu":
        pytest.skip("CPU only; see test_gpu.py")
    return load_dataset("taobao").get_ranking_inputs(NUM_USERS)


def test_top_k_cpu_time(compare, device, ranking_inputs):
    user_emb, item_emb, purchases = ranking_inputs
    label, fastest_baseline = select_fastest(
        {
            f"GEMM and topk, {chunk_size} users per chunk": torch_ops.make_top_k(
                user_emb, item_emb, K, purchases, chunk_size
            )
            for chunk_size in CHUNK_SIZES
        },
        device,
    )
    baselines = {label: fastest_baseline}
    function = functools.partial(top_k, user_emb, item_emb, K, exclude=purchases)
    expected = function()[0]
    assert_close([expected], fastest_baseline()[:1])

    if importlib.util.find_spec("implicit"):
        from implicit.cpu.topk import topk

        rows, columns = (index.numpy() for index in torch_ops.get_observed_indices(purchases)[0])
        exclusion_matrix = scipy.sparse.csr_matrix(
            (np.ones(len(rows)), (rows, columns)), purchases.shape
        )
        baselines["implicit"] = lambda: topk(
            item_emb.numpy(), user_emb.numpy(), K, filter_query_items=exclusion_matrix
        )
        assert_close([expected], [torch.from_numpy(baselines["implicit"]()[1])])
    else:
        warn_skipped_baseline("implicit")
    if importlib.util.find_spec("faiss"):
        import faiss

        index = faiss.IndexFlatIP(item_emb.shape[1])
        index.add(item_emb.numpy())
        search = baselines["faiss IndexFlatIP, excluding nothing"] = lambda: index.search(
            user_emb.numpy(), K
        )
        assert_close(top_k(user_emb, item_emb, K)[:1], [torch.from_numpy(search()[0])])
    else:
        warn_skipped_baseline("faiss")
    compare(
        f"top_k, taobao: {NUM_USERS:,} users, k = {K}", function, baselines, measure_memory=True
    )


def test_rank_of_cpu_time(compare, device, ranking_inputs):
    user_emb, item_emb, purchases = ranking_inputs
    targets = sample_targets(*ranking_inputs)
    label, fastest_baseline = select_fastest(
        {
            f"GEMM and count, {chunk_size} users per chunk": torch_ops.make_rank_of(
                user_emb, item_emb, targets, purchases, chunk_size
            )
            for chunk_size in CHUNK_SIZES
        },
        device,
    )
    function = functools.partial(rank_of, user_emb, item_emb, targets, exclude=purchases)
    assert_close([function()], [fastest_baseline().float()], 1e-3)
    compare(f"rank_of, taobao: {NUM_USERS:,} users", function, {label: fastest_baseline})
