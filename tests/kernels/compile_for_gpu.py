"""Compiles the Triton kernels for a GPU that need not be present, and prints their resource usage
and main loops as JSON.

The kernels' own launch code runs on CPU tensors against a substitute driver, so they get the tiles
and specializations of a real call. Triton reads TRITON_INTERPRET on import, so `compile_cases`
runs this file in a process of its own.

    python -m tests.kernels.compile_for_gpu COMPUTE_CAPABILITY CASE...

A case is comma-separated `field=value` pairs for `Case`, such as `op=top_k,dim=128`.
"""

import ast
import collections
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

OPCODES = {
    "tensor_core": ("HGMMA", "HMMA"),
    "async_copy": ("LDGSTS",),
    "global_load": ("LDG", "LD"),
    "barrier": ("BAR",),
    "spill": ("LDL", "STL"),
}


class Case(NamedTuple):
    op: str = "chcf_loss"
    dtype: str = "float32"  # or "tf32"
    dim: int = 64
    num_behaviors: int = 2
    penalty: str = "square"
    hinge: bool = True
    reduction: str = "sum"
    compute_grads: bool = True
    num_users: int = 1024
    num_items: int = 999
    k: int = 10


def compile_cases(compute_capability, cases):
    """For each case, a record of each kernel that it launches."""
    command = [sys.executable, "-m", __spec__.name, str(compute_capability), *cases]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    )


def parse_case(text):
    fields = dict(field.split("=") for field in text.split(","))
    return Case(**{
        name: value if Case.__annotations__[name] is str else ast.literal_eval(value)
        for name, value in fields.items()
    })  # fmt: skip


@functools.cache
def get_resource_usage(compiled):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    return {
        "name": compiled.name,
        "hash": compiled.hash,
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "thread_count": 32 * compiled.metadata.num_warps,
        "shared_bytes": compiled.metadata.shared,
        "main_loops": find_main_loops(listing),
    }


def find_main_loops(listing):
    """The opcode counts of each loop that holds a tensor-core instruction."""
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w\s+)?([A-Z0-9_]+)([^;]*);"
    code = [(int(address, 16), *rest) for address, *rest in re.findall(pattern, listing)]
    loops = []
    for end, opcode, operands in code:
        if opcode == "BRA" and (start := int(re.findall(r"0x\w+", operands)[-1], 16)) < end:
            body = collections.Counter(name for address, name, _ in code if start <= address <= end)
            counts = {group: sum(body[name] for name in names) for group, names in OPCODES.items()}
            if counts["tensor_core"]:
                loops.append(counts | {"instructions": body.total(), "opcodes": dict(body)})
    return loops


def run_case(case):
    from fastmb.kernels import adagrad, arguments, chcf, ranking, softmax

    torch.backends.cuda.matmul.fp32_precision = "tf32" if case.dtype == "tf32" else "ieee"
    dtype = getattr(torch, case.dtype.replace("tf32", "float32"))
    counts = (case.num_users, case.num_items)
    user_emb, item_emb = (torch.empty(count, case.dim, dtype=dtype) for count in counts)
    pairs = arguments.PairArrays.empty(case.num_users, "cpu")
    if case.op == "adagrad":
        updates = [
            arguments.AdagradUpdate(*[user_emb] * 3, rows, 0.1) for rows in (None, pairs.rows)
        ]
        return adagrad.apply_adagrad(updates, 1e-10)
    if case.op == "score_pairs":
        scores = torch.empty(case.num_users)
        return ranking.score_pairs(user_emb, item_emb, pairs.rows, pairs.rows, scores)
    if case.op in ("top_k", "rank_of"):
        indices = torch.empty(case.num_users, case.k, dtype=torch.int64)
        inputs = indices.float() if case.op == "top_k" else indices
        return getattr(ranking, case.op)(user_emb, item_emb, pairs, inputs, indices)

    def make_grad(tensor):
        return tensor.float() if case.compute_grads and tensor is not None else None

    row_weights = torch.empty(case.num_users) if case.reduction == "none" else None
    loss = torch.empty(() if row_weights is None else case.num_users)
    if case.op in ("softmax_loss", "logsumexp_scores"):
        targets = pairs.rows if case.op == "softmax_loss" else None
        tensors = (user_emb, item_emb, targets, row_weights, *map(make_grad, (user_emb, item_emb)))
        return softmax.softmax_loss(arguments.SoftmaxProblem(*tensors, loss, loss.sum(), 5.0, 1.0))

    has_scores = case.op == "chcf_loss_from_scores"
    operands = []
    for emb in (user_emb, item_emb):
        inputs = (None if has_scores else emb, torch.empty(len(emb), case.num_behaviors))
        operands.append(arguments.LossOperand(*inputs, *map(make_grad, inputs)))
    weights = [0.5] * case.num_behaviors
    options = arguments.LossOptions(weights, 0.5, 0.1, case.penalty, case.hinge, True)
    problem = arguments.LossProblem(*operands, pairs, options, row_weights, 1.0, loss, loss.sum())
    if not has_scores:
        chcf.chcf_loss(problem)
        return chcf.scale_grads(
            [user_emb.float(), item_emb.float()], problem.nan_flag, problem.nan_flag
        )
    scores = torch.empty(counts, dtype=dtype)
    return chcf.chcf_loss_from_scores(scores, make_grad(scores), problem)


def main(compute_capability, *cases):
    import triton
    from triton.backends.compiler import GPUTarget

    from fastmb.kernels import launch

    target = GPUTarget("cuda", int(compute_capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    launch.INTERPRETER_PROPERTIES = launch.DeviceProperties(target.arch, 132)
    report, run_kernel = collections.defaultdict(list), triton.JITFunction.run

    def compile_kernel(kernel, *args, warmup, **kwargs):
        usage = get_resource_usage(run_kernel(kernel, *args, warmup=True, **kwargs))
        arguments = dict(zip(kernel.arg_names, args, strict=True))
        pair_count = arguments.get("BLOCK_M", 0) * arguments.get("BLOCK_N", 0)
        report[case].append(usage | {"pairs_per_thread": pair_count / usage["thread_count"]})

    with mock.patch.object(triton.JITFunction, "run", compile_kernel):
        for case in cases:
            run_case(parse_case(case))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
