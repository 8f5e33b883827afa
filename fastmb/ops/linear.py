"""A cascade's transform: (N, dim) embeddings times (dim, dim) weights, and both gradients.

BLAS libraries run these shapes far below their peak, above all the weights' gradient.
"""

import torch

from fastmb.ops.executor import Executor, TensorPair, allocate_like, cast_pair

_MAX_KERNEL_DIM = 128  # from here on BLAS is as fast
_MAX_CPU_LANES = 16
# Partial sums of the weights' gradient: about two blocks per multiprocessor.
_CUDA_SPLIT_COUNT = 256


def apply_linear(
    executor: Executor,
    embeddings: TensorPair,
    weights: TensorPair,
    *,
    transpose_weights: bool = False,
    addends: TensorPair | None = None,
    saved_inputs: TensorPair | None = None,
    grad_weights: TensorPair | None = None,
) -> TensorPair:
    """Return `emb @ weight + addend` for the users and the items.

    Given `saved_inputs`, also write `saved_input.T @ emb` to `grad_weights`. All tensors are
    contiguous. The weights and their gradients are float32, or float64 if the embeddings are.
    """
    if executor.backend in ("avx2", "portable") and (dtype := embeddings[0].dtype).itemsize == 2:
        # Without AVX-512, torch's 16-bit products are many times slower than float32 ones.
        outputs = apply_linear(
            executor,
            cast_pair(embeddings, torch.float32),
            weights,
            transpose_weights=transpose_weights,
            addends=addends and cast_pair(addends, torch.float32),
            saved_inputs=saved_inputs and cast_pair(saved_inputs, torch.float32),
            grad_weights=grad_weights,
        )
        return cast_pair(outputs, dtype)

    outputs, (users, _) = allocate_like(embeddings), embeddings
    dim = users.shape[1]
    has_kernel = executor.extension is not None and dim <= _MAX_KERNEL_DIM
    if has_kernel and executor.backend == "cuda":
        partials = weights[0].new_empty(_CUDA_SPLIT_COUNT, dim, dim) if saved_inputs else None
        inputs = (embeddings, weights, transpose_weights, addends, saved_inputs)
        executor.extension.apply_linear(
            *inputs, outputs, grad_weights, partials, *executor.launch_arguments
        )
        return outputs

    optional_pairs = [pair or (None, None) for pair in (addends, saved_inputs, grad_weights)]
    for emb, weight, output, addend, saved_input, grad_weight in zip(
        embeddings, weights, outputs, *optional_pairs, strict=True
    ):
        weight = (weight.T if transpose_weights else weight).to(emb.dtype)
        if has_kernel and emb.dtype == torch.float32 and dim % _MAX_CPU_LANES == 0:
            tensors = (emb, weight.contiguous(), addend, saved_input, output, grad_weight)
            executor.extension.apply_linear(*tensors, *executor.launch_arguments)
            continue
        # With out=, autocast leaves the products in the embeddings' dtype.
        if addend is None:
            torch.mm(emb, weight, out=output)
        else:
            torch.addmm(addend, emb, weight, out=output)
        if saved_input is not None:
            grad_weight.copy_(torch.mm(saved_input.T, emb, out=emb.new_empty(dim, dim)))
    return outputs
