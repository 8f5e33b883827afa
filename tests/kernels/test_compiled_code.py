"""The Triton kernels compile for real GPUs, with pipelined tensor-core main loops."""

import pytest

from tests.kernels.compile_for_gpu import compile_cases

pytest.importorskip("triton")

# The most shared memory that every GPU of the family gives a block.
MAX_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
PIPELINED_CASES = [
    "op=chcf_loss",
    "dtype=bfloat16,dim=128,penalty=linear",
    "op=top_k",
    "op=rank_of",
    "op=softmax_loss",
]
# Every other branch and the limits. Triton would turn a size of 1 into a constant.
OTHER_CASES = [
    "dim=256,penalty=exp,num_behaviors=1,reduction=none",
    "dim=1,dtype=tf32,num_behaviors=16,hinge=False,compute_grads=False,num_users=1,num_items=1",
    "op=chcf_loss_from_scores,dtype=float16,reduction=none",
    "op=top_k,dim=256,dtype=bfloat16,num_users=1,num_items=1,k=1",
    "op=top_k,k=2000",
    "op=logsumexp_scores,dtype=bfloat16,dim=256,reduction=none,num_users=1,num_items=1",
    "op=score_pairs,dim=50",
    "op=adagrad",
]


@pytest.mark.parametrize("compute_capability", [80, 90])
def test_kernels_compile_with_pipelined_main_loops(compute_capability):
    report = compile_cases(compute_capability, PIPELINED_CASES + OTHER_CASES)
    assert list(report) == PIPELINED_CASES + OTHER_CASES
    for case, kernels in report.items():
        for kernel in kernels:
            assert kernel["shared_bytes"] <= MAX_SHARED_BYTES[compute_capability], (case, kernel)
    for case in PIPELINED_CASES:
        loops = [loop for kernel in report[case] for loop in kernel["main_loops"]]
        assert len(loops) == (1 if case == "op=rank_of" else 2), case
        for loop in loops:
            assert loop["async_copy"] > 0, (case, loop)
            assert loop["global_load"] == loop["spill"] == 0, (case, loop)


@pytest.mark.parametrize("op", ["top_k", "rank_of"])
def test_ranking_compiles_once_for_all_sizes(op):
    sizes = [(1, 1, 1), (16, 4096, 16), (37, 999, 100), (4096, 39_493, 10), (3000, 10**6, 7)]
    cases = [f"op={op},num_users={users},num_items={items},k={k}" for users, items, k in sizes]
    kernels = [kernel for launches in compile_cases(90, cases).values() for kernel in launches]
    assert len({kernel["hash"] for kernel in kernels}) == {"top_k": 5, "rank_of": 3}[op]
