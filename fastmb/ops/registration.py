"""Registers an op with torch: its kernel, its `vmap` rule and its derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.utils import is_tensorlist_like_type
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
_CONSTANT_TYPES = {int, float, bool, str, list, type(None)}  # `isinstance(x, Tensor)` is slow
_LIBRARY = torch.library.Library("fastmb", "FRAGMENT")


def register_op(name: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define `torch.ops.fastmb.<name>` with the signature of `implementation`, and return it.

    `torch.library.custom_op` does the same, but imports Dynamo: 1.7 s and 150 MB.
    """
    qualified_name = f"fastmb::{name}"
    torch.library.define(
        qualified_name, torch.library.infer_schema(implementation, mutates_args=())
    )
    torch.library.impl(qualified_name, "default", implementation)
    torch.library.register_fake(qualified_name, fake)
    op = getattr(torch.ops.fastmb, name).default
    torch.library.register_vmap(qualified_name, functools.partial(_map_over_batch, op))
    return op


def _map_over_batch(op: Any, info: Any, in_dims: Any, *args: Any) -> tuple[Any, int]:
    """The `vmap` rule: one call of `op` for each element of the batch."""

    def select_element(index: int, arg: Any, dim: int | None) -> Any:
        return arg if dim is None else arg.select(dim, index)

    outputs = [
        op(*pytree.tree_map(functools.partial(select_element, index), args, in_dims))
        for index in range(info.batch_size)
    ]
    return pytree.tree_map(lambda *tensors: torch.stack(tensors), *outputs), 0


def is_forward_ad_active() -> bool:
    """Whether a tensor can have a tangent: inside `torch.func.jvp` or `forward_ad.dual_level`."""
    return forward_ad._current_level >= 0


def is_plain_eager(*args: Any) -> bool:
    """Whether nothing traces, transforms or intercepts an op on `args`, except reverse-mode
    autograd, so that its implementation can be called without the dispatcher."""
    if (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or is_forward_ad_active()
    ):
        return False
    for arg in args:
        if (arg_type := type(arg)) in _PLAIN_TYPES:
            if arg.is_meta:
                return False
        elif arg_type not in _CONSTANT_TYPES and isinstance(arg, Tensor):
            return False
    return True


def register_constant_op(
    name: str, implementation: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """Register an op whose results are constants in every mode of autograd, like those of
    `detach`, and return a function to call it, which in plain eager code skips the dispatcher."""
    op = register_op(name, implementation, fake)

    def call_op(*args: Any) -> Any:
        if not is_plain_eager(*args):
            return op(*[arg.detach() if isinstance(arg, Tensor) else arg for arg in args])
        return implementation(
            *[arg.detach() if getattr(arg, "requires_grad", False) else arg for arg in args]
        )

    return call_op


def register_autograd(
    op: Any,
    implementation: Callable[..., Any],
    setup_context: Callable[..., None],
    backward: Callable[..., Any],
    jvp: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Give `op` its derivatives in both modes, and return a function to call in its place.

    `torch.library.register_autograd` drops tangents and rejects `torch.func.grad`. This registers
    a kernel that records one level of autograd and redispatches, as those of torch's own ops do,
    so transforms nest and compile. The dispatcher takes longer than a GPU needs for a batch, so in
    plain eager code the returned function bypasses it.

    Args:
        op: from `register_op`. Its arguments and its result may be lists of tensors.
        implementation: as passed to `register_op`.
        setup_context: `(ctx, inputs, output)`, as for `torch.library.register_autograd`.
        backward: `(ctx, *grad_outputs)`, or `(ctx, grad_outputs)` if `op` returns a list. It
            returns a gradient for each argument; for a list argument, a list or None. It must be
            differentiable in both modes, so it calls only torch's ops and ops registered here.
        jvp: `(inputs, tangents)`, two sequences in the structure of the arguments, with None for
            every missing tangent. It returns the outputs' tangents, and must be differentiable
            like `backward`. If None, forward mode raises NotImplementedError.
    """
    name, schema = op.name().removeprefix("fastmb::"), op._schema
    arg_count, returns_list = len(schema.arguments), is_tensorlist_like_type(schema.returns[0].type)
    list_indices = [i for i, a in enumerate(schema.arguments) if is_tensorlist_like_type(a.type)]

    def flatten_args(args: Sequence[Any]) -> Sequence[Any]:
        """Autograd sees only top-level tensors: replace each list by its length and append it."""
        flat_args = list(args)
        for index in list_indices:
            flat_args[index] = len(args[index])
            flat_args += args[index]
        return flat_args

    def unflatten_args(flat_args: Sequence[Any], lengths: Sequence[int]) -> tuple[Any, ...]:
        args, start = list(flat_args[:arg_count]), arg_count
        for index, length in zip(list_indices, lengths, strict=True):
            args[index] = list(flat_args[start : start + length])
            start += length
        return tuple(args)

    def run_forward(ctx: Any, *flat_args: Any) -> Any:
        """The last of `flat_args` is the function that computes the output."""
        args = flat_args[:-1]
        if list_indices:
            ctx.list_lengths = [flat_args[index] for index in list_indices]
            args = unflatten_args(flat_args, ctx.list_lengths)
        output = flat_args[-1](*args)
        setup_context(ctx, args, output)
        return tuple(output) if returns_list else output

    def run_backward(ctx: Any, *grad_outputs: Any) -> tuple[Any, ...]:
        grads = backward(ctx, list(grad_outputs)) if returns_list else backward(ctx, *grad_outputs)
        flat_grads = list(grads[:arg_count])
        for position, index in enumerate(list_indices):
            flat_grads += grads[index] or [None] * ctx.list_lengths[position]
            flat_grads[index] = None
        return *flat_grads, None

    def run_dispatched_forward(ctx: Any, *flat_args: Any) -> Any:
        ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in flat_args[:-1]]
        ctx.list_lengths = [flat_args[index] for index in list_indices]
        output = run_forward(ctx, *flat_args)
        ctx.save_for_forward(*[arg if isinstance(arg, Tensor) else None for arg in flat_args[:-1]])
        return output

    def run_jvp(ctx: Any, *_: Any) -> Any:
        if jvp is None:
            raise NotImplementedError(f"{name} has no forward-mode derivative; use reverse mode")
        # Autograd disables forward mode here, which would zero the derivative of an outer jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            duals = [
                (constant, None) if tensor is None else forward_ad.unpack_dual(tensor, level=0)
                for tensor, constant in zip(ctx.saved_tensors, ctx.constants, strict=True)
            ]
            inputs, tangents = (
                unflatten_args(values, ctx.list_lengths) for values in zip(*duals, strict=True)
            )
            output_tangents = jvp(inputs, tangents)
        return tuple(output_tangents) if returns_list else output_tangents

    def define_function(base: type, **methods: Callable[..., Any]) -> Any:
        return type(name, (base,), {key: staticmethod(method) for key, method in methods.items()})

    eager_function = define_function(
        torch.autograd.Function, forward=run_forward, backward=run_backward
    )
    dispatched_function = define_function(
        _SingleLevelFunction, forward=run_dispatched_forward, backward=run_backward, jvp=run_jvp
    )

    def run_autograd_kernel(keyset: Any, *args: Any) -> Any:
        grad_mode, forward_grad_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def redispatch(*args: Any) -> Any:
            # `apply` disables both modes, but the outer transforms must record the call too.
            with (
                torch.set_grad_enabled(grad_mode),
                forward_ad._set_fwd_grad_enabled(forward_grad_mode),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)

        with enable_single_level_autograd_function():
            output = dispatched_function.apply(*flatten_args(args), redispatch)
        return list(output) if returns_list else output

    _LIBRARY.impl(name, run_autograd_kernel, "Autograd", with_keyset=True)

    def call_op(*args: Any) -> Any:
        flat_args = flatten_args(args) if list_indices else args
        if not is_plain_eager(*flat_args):
            return op(*args)
        output = eager_function.apply(*flat_args, implementation)
        return list(output) if returns_list else output

    return call_op
