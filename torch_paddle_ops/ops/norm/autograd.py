"""Runs a validated plan: the one autograd Function around the norm's kernel pair.

`inputs` has the fields of NormInputs, and `stats` those of RunningStats. On this path they are
base tuples, which are cheaper to build, and autograd spends no time on the tensors in `stats`.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..._compat.core import get_direct_apply
from ..fast_path import can_use_kernel
from ..history import add_dependencies, restore_parameter
from ..operands import cast, get_compute_dtype, sum_to, to_strided
from . import decomposition
from .config import NormInputs, NormPlan, RunningStats, get_kernel_arguments
from .kernels import NATIVE_KERNELS, get_saved_sizes


@cache
def _make_output_mask(*needs_grad: Any) -> int:
    return sum(bool(is_needed) << index for index, is_needed in enumerate(needs_grad))


def _launch_forward(plan: NormPlan, stats: Any, inputs: Any, saves_values: bool) -> Any:
    """Returns the output and `saved`: the statistics and parameter values that the kernel used."""
    forward, arguments = plan.kernels.forward, plan.forward_arguments
    if plan.updates_stats_in_python:
        out, saved = forward(*inputs, None, None, None, 0.0, True, *arguments)
        x, _, input_bias, *_ = inputs
        mean, variance, *_ = saved.split_with_sizes(get_saved_sizes(x, plan.config.groups))
        if plan.cancels_input_bias and input_bias is not None:
            mean = mean.view(-1, len(input_bias)) + input_bias
        decomposition.update_running_stats(x, mean, variance, RunningStats(*stats))
        return out, saved
    mean, variance, batch_count, momentum = stats
    outs = forward(*inputs, mean, variance, batch_count, momentum or 0.0, saves_values, *arguments)
    if batch_count is not None and plan.config.training:
        increment_version(batch_count)
    return outs


def apply_no_grad(plan: NormPlan, stats: Any, *inputs: Any) -> Tensor:
    return _launch_forward(plan, stats, inputs, False)[0]


def _get_forward_mask(
    x: Tensor, residual: Any, saved: Tensor, sample_scale: Any, plan: NormPlan
) -> Tensor | None:
    """The mask of an activation that comes last, whose input other code may round across 0.

    It is the kernel's gradient of the residual, for a grad_output of 1 and a slope of 0.
    """
    if plan.activation is None or plan.activation.get_mask is None or plan.config.activates_first:
        return None
    if plan.config.saves_output:
        return plan.activation.get_mask(residual)
    if not can_use_kernel(x, residual, saved):
        return None
    ones, zeros = (x.new_full((), value).expand_as(x) for value in (1, 0))
    tensors = ones, x, zeros if residual is None else residual, saved
    output_mask = _make_output_mask(*NormInputs(x=False, residual=True))
    without_alpha = *plan.backward_arguments[:3], 0, False
    arguments = *without_alpha, *get_kernel_arguments(plan.config._replace(negative_slope=0.0))
    gradients = NATIVE_KERNELS.backward(
        *tensors, False, output_mask, *arguments, None, sample_scale
    )
    return NormInputs(*gradients).residual != 0


def _compute_bias_gradients(ctx: Any, grad: Tensor) -> Any:
    """Backward for a plan that does not save its input: a bias, a sum and a (Leaky)ReLU."""
    plan, (out,), (input_bias, *_) = ctx.plan, ctx.saved_tensors, ctx.operand_parameters
    _, _, needs_x, needs_residual, needs_bias, *_ = ctx.needs_input_grad
    has_output, grad_bias = out is not None, None
    if not plan.kernels.can_use_backward(grad):
        grad = to_strided(grad)
        if has_output:
            mask = plan.activation.get_mask(out)
            grad = plan.activation.backward(
                add_dependencies(grad, out), mask, plan.config.negative_slope
            )
        if needs_bias:
            terms = cast(grad, get_compute_dtype(grad.dtype))
            grad_bias = sum_to(terms, input_bias, grad.dim() - 2)
            if not grad_bias.requires_grad:  # a convolution's can always be differentiated again
                grad_bias = add_dependencies(grad_bias, input_bias)
    elif needs_bias or has_output:
        tensors = grad, out if has_output else grad, out, None
        output_mask = _make_output_mask(has_output, False, needs_bias)
        grad_x, _, grad_bias, _, _, _ = plan.kernels.backward(
            *tensors, has_output, output_mask, *plan.backward_arguments, None, None
        )
        grad = grad_x if has_output else grad
    grad_x, grad_residual = grad if needs_x else None, grad if needs_residual else None
    return None, None, grad_x, grad_residual, grad_bias, None, None, None, None


class PaddleNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: NormPlan, stats: Any, *inputs: Any) -> Any:
        config = plan.config
        saves_values = config.saves_input or config.kind != "none"
        out, saved = _launch_forward(plan, stats, inputs, saves_values)
        # Backward reads the parameters' values from `saved`, so an update before it has no effect.
        # Only a higher derivative needs the parameters themselves, for their history.
        ctx.plan, (x, residual, *ctx.operand_parameters, sample_scale) = plan, inputs
        residual = out if config.saves_output else residual if plan.activation else None
        if saves_values:
            ctx.save_for_backward(x if config.saves_input else None, residual, saved, sample_scale)
        else:
            ctx.save_for_backward(residual)
        if not config.returns_output_alias:
            return out
        ctx.set_materialize_grads(False)
        return out, out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any, second_grad: Any = None) -> Any:
        plan = ctx.plan
        if grad is None:
            return (None,) * 9 if second_grad is None else PaddleNorm.backward(ctx, second_grad)
        if not plan.config.saves_input and plan.config.kind == "none":
            return _compute_bias_gradients(ctx, grad)
        x, residual, saved, sample_scale = ctx.saved_tensors
        _, _, needs_x, needs_residual, *needs_parameters, needs_scale = ctx.needs_input_grad
        assert not needs_scale, "sample_scale requires grad; expected a constant"
        if x is None:  # no gradient depends on its values, so any tensor like it will do
            assert not any(needs_parameters[1:]), "a frozen norm's parameter requires grad"
            x = to_strided(grad).detach() if residual is None else residual
        _, backward, can_use_backward = plan.kernels
        uses_kernel = can_use_backward(grad, x, saved) and (
            second_grad is None or can_use_backward(second_grad)
        )
        if not uses_kernel:
            grad = to_strided(grad)
            if second_grad is not None:
                grad, second_grad = grad + to_strided(second_grad), None
        # Otherwise the residual's gradient is `grad` itself.
        computes_residual = plan.activation is not None or second_grad is not None
        needs_grad = needs_x, needs_residual and computes_residual, *needs_parameters
        if uses_kernel:
            flags = plan.config.saves_output, _make_output_mask(*needs_grad)
            grad_x, grad_residual, *grad_parameters = backward(
                grad,
                x,
                residual,
                saved,
                *flags,
                *plan.backward_arguments,
                second_grad,
                sample_scale,
            )
        else:
            mask = _get_forward_mask(x, residual, saved, sample_scale, plan)
            mean, variance, *values = saved.split_with_sizes(get_saved_sizes(x, plan.config.groups))
            parameters = map(partial(restore_parameter, ctx), ctx.operand_parameters, values)
            inputs = NormInputs(x, residual, *parameters)._replace(sample_scale=sample_scale)
            grad_x, grad_residual, *grad_parameters = decomposition.compute_gradients(
                grad, inputs, mean, variance, mask, NormInputs(*needs_grad), plan
            )
        grad_residual = grad if needs_residual and not computes_residual else grad_residual
        return None, None, grad_x, grad_residual, *grad_parameters, None


apply_with_grad = get_direct_apply(PaddleNorm)
