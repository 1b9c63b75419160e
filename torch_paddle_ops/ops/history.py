"""Connects a differentiable backward pass to the autograd history that higher derivatives need."""

from typing import Any

import torch
from torch import Tensor

from .operands import cast


class SavedValue(torch.autograd.Function):
    """Returns `value`, and passes its gradient on to `parameter`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(parameter: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        return grad_output, None


def restore_parameter(ctx: Any, parameter: Tensor | None, saved_values: Tensor) -> Any:
    """Returns a tensor with the history of `parameter` and the values that forward read from it.

    `parameter` is an input of the node `ctx`, and the vector `saved_values` starts with its values.
    """
    if parameter is None:
        return None
    value = cast(saved_values[: parameter.numel()].view(parameter.shape), parameter.dtype)
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return value
    if not parameter.is_leaf and all(parameter.grad_fn is not fn for fn, _ in ctx.next_functions):
        raise RuntimeError(
            f"paddle_ops: a non-leaf parameter of shape {list(parameter.shape)} was modified by an "
            "inplace operation after forward, so backward cannot run with create_graph=True; "
            "pass a clone() of it to the op"
        )
    return SavedValue.apply(parameter, value)


def add_dependencies(value: Tensor, *sources: Tensor | None) -> Tensor:
    """Returns `value` as a function of `sources`, with derivatives of zeros instead of None.

    PyTorch's backward kernels are differentiable in every operand, even one that only selects a
    branch. An optimizer skips a parameter whose gradient is None, so the difference is visible.
    """
    for source in sources:
        if source is not None and source.requires_grad and torch.is_grad_enabled():
            # An empty sum is 0 even if `source` holds NaN, and subtracting it preserves -0.
            value = value - cast(source.unsqueeze(0)[:0].sum(), value.dtype)
    return value
