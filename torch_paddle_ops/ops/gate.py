"""Squeeze-and-excitation's two passes over a large tensor: its global mean, and its gating.

They are internal, and run on the norm's passes. `gate` has a value for each sample and channel.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._compat.core import get_direct_apply
from .fast_path import can_use_backward_kernel
from .kernels import define_kernel_op
from .operands import to_strided

_forward = define_kernel_op(
    "gate_forward(Tensor x, Tensor? scale, Tensor? shift, Tensor? residual) -> Tensor"
)
_reduce = define_kernel_op(
    "gate_reduce(Tensor grad_output, Tensor x, Tensor? scale, bool takes_mean) -> (Tensor?, Tensor)"
)


def _get_pooled_shape(x: Tensor) -> tuple[int, ...]:
    return *x.shape[:2], *[1] * (x.dim() - 2)


class PaddleGate(torch.autograd.Function):
    """x * gate + residual. It saves what PyTorch's product does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, residual: Tensor | None) -> Tensor:
        needs_x, needs_gate, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_gate else None, gate if needs_x else None)
        ctx.set_materialize_grads(False)
        return _forward(x, gate.flatten(), None, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None, None
        x, gate = ctx.saved_tensors
        grad_residual = grad if ctx.needs_input_grad[2] else None
        if x is not None and gate is not None and can_use_backward_kernel(grad, x, gate):
            grad_x, grad_gate = _reduce(grad, x, gate.flatten(), False)
            return grad_x, grad_gate.view(gate.shape), grad_residual
        grad = to_strided(grad)
        grad_gate = None if x is None else (grad * x).sum_to_size(_get_pooled_shape(x))
        return None if gate is None else grad * gate, grad_gate, grad_residual


class PaddleMean(torch.autograd.Function):
    """Returns the mean and an alias of x, so that one pass adds the gradients of both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keepdim: bool, keeps_format: bool) -> Any:
        _, sums = _reduce(x, x, None, True)
        ctx.shape, shape = x.shape, _get_pooled_shape(x) if keepdim else x.shape[:2]
        ctx.set_materialize_grads(False)
        mean = sums.view(shape)
        if keeps_format and not x.is_contiguous():
            mean = sums.as_strided(shape, (shape[1], 1, shape[1], shape[1]))
        return mean.detach(), x.detach()

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor | None, grad_alias: Tensor | None) -> Any:
        if grad_mean is None:
            return grad_alias, None, None
        shape = ctx.shape
        shift = to_strided(grad_mean) / math.prod(shape[2:])
        if grad_alias is not None and all(map(can_use_backward_kernel, (grad_alias, shift))):
            return _forward(grad_alias, None, shift.flatten(), None), None, None
        shift = shift.reshape(*shape[:2], *[1] * (len(shape) - 2)).expand(shape)
        return (
            shift.contiguous() if grad_alias is None else shift + to_strided(grad_alias),
            None,
            None,
        )


apply_gate, apply_mean = get_direct_apply(PaddleGate), get_direct_apply(PaddleMean)
