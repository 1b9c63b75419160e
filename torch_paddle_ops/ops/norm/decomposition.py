"""The norm and its gradients in differentiable PyTorch operations."""

from typing import Any

import torch
from torch import Tensor

from ..._compat.core import get_shape, guard_or_false, is_transform_active, preserve_versions
from ..history import add_dependencies
from ..operands import cast, is_sharded, sum_to, unsqueeze_trailing
from ..prelu import add_bias
from .config import NormInputs, NormPlan, RunningStats


def _broadcast_channels(values: Tensor, x: Tensor) -> Tensor:
    return unsqueeze_trailing(cast(values, x.dtype).flatten(), x.dim() - 2)


def _view_as_groups(x: Tensor, groups: int) -> tuple[Tensor, list[int]]:
    """Returns a view of x, and the axes that a normalization group spans in it."""
    if not groups:
        return x, [0, *range(2, x.dim())]
    # The vmap behind batched gradients has neither unflatten nor flatten.
    grouped = x.reshape(x.shape[0], groups, get_shape(x)[1] // groups, *x.shape[2:])
    return grouped, list(range(2, grouped.dim()))


def _compute_var_mean(x: Tensor, axes: Any) -> tuple[Tensor, Tensor]:
    if not is_sharded(x):
        return torch.var_mean(x, axes, correction=0, keepdim=True)
    # torch 2.10 cannot shard var_mean. In a float32 sum, an outlier's square would absorb the rest.
    mean = x.mean(axes, keepdim=True)
    return cast((x - mean).square().double().mean(axes, keepdim=True), x.dtype), mean


def _standardize(x: Tensor, mean: Any, variance: Any, plan: NormPlan) -> tuple[Tensor, Any, Any]:
    """Returns the standardized x, and the mean and variance used. Without any, x is unchanged."""
    groups, eps = plan.config.groups, plan.config.eps
    if plan.config.training and not plan.is_empty:
        grouped, axes = _view_as_groups(x, groups)
        # Centering on a first estimate removes that estimate's rounding error. No result depends
        # on the pivot, so it is detached.
        pivot = grouped.detach().mean(axes, keepdim=True)
        centered = grouped - pivot
        variance, offset = _compute_var_mean(centered, axes)
        standardized = (centered - offset) * (variance + eps).rsqrt()
        return standardized.reshape(x.shape) if groups else standardized, pivot + offset, variance
    if plan.config.training or mean is None or variance is None:
        return x, None, None
    mean, variance = _broadcast_channels(mean, x), _broadcast_channels(variance, x)
    return (x - mean) * (variance + eps).rsqrt(), mean, variance


def _apply_weight(x: Tensor, weight: Any) -> Tensor:
    return x if weight is None else x * _broadcast_channels(weight, x)


def _apply_sample_scale(x: Tensor, sample_scale: Any) -> Tensor:
    return x if sample_scale is None else x * cast(sample_scale, x.dtype)


def _apply_affine(x: Tensor, inputs: NormInputs) -> Tensor:
    x = _apply_weight(x, inputs.weight)
    x = x if inputs.bias is None else x + _broadcast_channels(inputs.bias, x)
    x = _apply_sample_scale(x, inputs.sample_scale)
    return x if inputs.residual is None else x + cast(inputs.residual, x.dtype)


def _get_slope(z: Tensor, alpha: Any, plan: NormPlan) -> Any:
    return plan.config.negative_slope if alpha is None else _broadcast_channels(alpha, z)


def _activate(z: Tensor, alpha: Any, plan: NormPlan) -> Tensor:
    return z if plan.activation is None else plan.activation.forward(z, _get_slope(z, alpha, plan))


def _store_buffer(buffer: Tensor, values: Tensor) -> None:
    # torch.func.grad and jvp reject copy_ into a captured tensor, which F.batch_norm may mutate.
    if is_transform_active() and torch.func.debug_unwrap(buffer) is buffer:
        torch._foreach_copy_([buffer], [values.detach()])
    else:
        buffer.copy_(values.detach())


def _update_average(running: Tensor, value: Tensor, momentum: Any) -> None:
    dtype = torch.promote_types(running.dtype, value.dtype)
    # PyTorch's batch norm saves its running statistics and does not increment their versions. An
    # increment would make a pending backward of the same layer raise.
    with preserve_versions(() if running.is_inference() else (running,)):
        average = (1 - momentum) * cast(running, dtype) + momentum * cast(value, dtype)
        _store_buffer(running, average)


def update_running_stats(x: Tensor, mean: Any, variance: Any, stats: RunningStats) -> None:
    """`mean` and `variance` have a value for each normalization group, or are None."""
    running_mean, running_var, num_batches_tracked, momentum = stats
    if mean is not None and running_mean is not None and running_var is not None:
        if momentum is None and num_batches_tracked is not None:
            momentum = cast(num_batches_tracked.reshape(()) + 1, mean.dtype).reciprocal()
        count, channel_count = x.numel() // mean.numel(), get_shape(x)[1]
        strides = running_mean.stride(0), running_var.stride(0)
        if channel_count > 1 and any(guard_or_false(stride == 0) for stride in strides):
            raise RuntimeError("paddle_ops: a running statistic overlaps itself; clone() it first")
        _update_average(running_mean, mean.reshape(-1, channel_count).mean(0), momentum)
        unbiased = variance.reshape(-1, channel_count).mean(0) * count / (count - 1)
        _update_average(running_var, unbiased, momentum)
    if num_batches_tracked is not None:
        _store_buffer(num_batches_tracked, num_batches_tracked + 1)


def compute_output(inputs: NormInputs, stats: RunningStats, plan: NormPlan) -> Tensor:
    config: Any = plan.config
    u = add_bias(inputs.x, inputs.input_bias, bias_axis=1)
    u = _activate(u, inputs.alpha, plan) if config.activates_first else u
    standardized, mean, variance = _standardize(u, stats.running_mean, stats.running_var, plan)
    z = _apply_affine(standardized, inputs)
    out = cast(z if config.activates_first else _activate(z, inputs.alpha, plan), config.dtype)
    if config.training:
        update_running_stats(inputs.x, mean, variance, stats)
    return out.clone() if out is inputs.x else out


def compute_gradients(
    grad_output: Tensor,
    inputs: NormInputs,
    mean: Tensor,
    variance: Tensor,
    mask: Tensor | None,
    needs_grad: NormInputs,
    plan: NormPlan,
) -> list[Tensor | None]:
    """`mask` is the one that forward used for an activation that comes last, if it is known."""
    x, _, input_bias, weight, bias, alpha, sample_scale = inputs
    config, activation = plan.config, plan.activation
    # For a cancelled input_bias, the product keeps only its history, and NaN if it is not finite.
    is_cancelled = plan.cancels_input_bias and input_bias is not None
    u = add_bias(x, input_bias * 0 if is_cancelled else input_bias, bias_axis=1)
    norm_input = _activate(u, alpha, plan) if config.activates_first else u
    standardized, _, variance = _standardize(norm_input, mean, variance, plan)
    if config.kind == "group":  # PyTorch's group norm may give its bias zeros instead of None
        standardized = add_dependencies(standardized, bias)

    def differentiate_activation(grad: Tensor, z: Tensor, mask: Any) -> tuple[Tensor, Any]:
        assert activation is not None
        if activation.get_mask is None:
            return activation.backward(grad, z, config.negative_slope), None
        mask = activation.get_mask(z) if mask is None else mask
        grad = add_dependencies(grad, z, alpha)
        terms = torch.where(mask, 0, grad) * torch.where(mask, 0, z) if needs_grad.alpha else None
        return activation.backward(grad, mask, _get_slope(z, alpha, plan)), terms

    grad_z, grad_alpha = cast(grad_output, u.dtype), None
    if activation and not config.activates_first:
        z = _apply_affine(standardized, inputs)
        grad_z, grad_alpha = differentiate_activation(grad_z, z, mask)
    grad_affine = _apply_sample_scale(grad_z, sample_scale)
    grad_u = _apply_weight(grad_affine, weight)
    if config.training:
        grad_u, axes = _view_as_groups(grad_u, config.groups)
        grouped, _ = _view_as_groups(standardized, config.groups)
        centered = grad_u - grad_u.mean(axes, keepdim=True)
        grad_u = centered - grouped * (grad_u * grouped).mean(axes, keepdim=True)
    grad_u = grad_u * (variance + config.eps).rsqrt()
    grad_u = grad_u.reshape(x.shape) if config.groups else grad_u
    if activation and config.activates_first:
        grad_u, grad_alpha = differentiate_activation(grad_u, u, None)

    def sum_gradient(name: str, operand: Tensor, terms: Tensor) -> Tensor:
        gradient = sum_to(terms, operand, 0 if name in ("x", "residual") else x.dim() - 2)
        return gradient if gradient.requires_grad else add_dependencies(gradient, u, weight)

    grad_input_bias = grad_u * 0 if is_cancelled and needs_grad.input_bias else grad_u
    grad_weight = grad_affine * standardized if needs_grad.weight else None
    terms = grad_u, grad_z, grad_input_bias, grad_weight, grad_affine, grad_alpha
    rows: Any = zip(needs_grad, NormInputs._fields, inputs, terms, strict=False)
    return [sum_gradient(*row) if is_needed else None for is_needed, *row in rows]
