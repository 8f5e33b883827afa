"""The Triton kernels' main loops as compiled for sm_90. This needs no GPU."""

import pytest

from tests.kernels.compile_for_gpu import compile_cases

pytest.importorskip("triton")

# Each case's limit on instructions per pair and thread.
INSTRUCTION_LIMITS = {
    "op=chcf_loss": 50,
    "op=top_k": 10,
    "op=rank_of": 15,
}


def test_main_loops_sm90_meet_instruction_limits(benchmark, record_note):
    for case, kernels in benchmark.pedantic(compile_cases, (90, list(INSTRUCTION_LIMITS))).items():
        for kernel in kernels:
            for loop in kernel["main_loops"]:
                instruction_count = loop["instructions"] / kernel["pairs_per_thread"]
                record_note(
                    f"{kernel['name']} ({case}): {instruction_count:.1f} instructions per pair, "
                    f"{loop['barrier']} barriers, {loop['global_load']} synchronous loads, "
                    f"{loop['spill']} spills"
                )
                assert instruction_count <= INSTRUCTION_LIMITS[case]
                assert loop["global_load"] == loop["spill"] == 0
