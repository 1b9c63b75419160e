"""batch_norm_prelu, group_norm_prelu, and norm_chain, which exposes every option of the kernels."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ..fast_path import Function
from ..operands import cast, check_same_device, get_kernel_dtype
from ..registry import define_public_op
from .activations import ActivationKind
from .autograd import apply_no_grad, apply_with_grad
from .config import (
    TENSOR_NAMES,
    NormConfig,
    NormInputs,
    RunningStats,
    make_launch_plan,
    make_plan_from_metadata,
)
from .decomposition import compute_output

_get_cached_plan = lru_cache(1024)(make_plan_from_metadata)


def _check_stats_are_constant(op: str, running_mean: Any, running_var: Any) -> None:
    if running_mean is not None and (running_mean.requires_grad or running_var.requires_grad):
        raise RuntimeError(
            f"{op}: running_mean or running_var requires grad, but the op is not differentiable "
            "with respect to them; expected buffers, or detach() them"
        )


def _cast_operands(inputs: NormInputs, stats: RunningStats, training: bool) -> tuple[Any, Any]:
    def cast_tensor(tensor: Tensor | None) -> Any:
        return None if tensor is None else cast(tensor, get_kernel_dtype(tensor.dtype, x_dtype))

    x_dtype = inputs.x.dtype
    inputs = NormInputs(*map(cast_tensor, inputs))
    if not training:  # in training they are mutated, and so cannot be copies
        mean, variance = cast_tensor(stats.running_mean), cast_tensor(stats.running_var)
        stats = stats._replace(running_mean=mean, running_var=variance)
    return inputs._replace(alpha=None if inputs.alpha is None else inputs.alpha.flatten()), stats


def _run_kernel(inputs: Any, stats: Any, *config_fields: Any) -> Tensor:
    running_mean, running_var, num_batches_tracked, _ = stats
    tensors = *inputs, running_mean, running_var, num_batches_tracked
    metadata = tuple([each if each is None else (each.shape, each.dtype) for each in tensors])
    plan, apply = _get_cached_plan(metadata, *config_fields), apply_no_grad
    if is_grad_enabled():
        _check_stats_are_constant(plan.op, running_mean, running_var)
        for operand in inputs:
            if operand is not None and operand.requires_grad:
                apply = apply_with_grad
                break
        # Autograd would raise only after the running statistics are updated.
        if apply is apply_with_grad and inputs[0].is_inference():
            raise RuntimeError(
                f"{plan.op}: x is an inference tensor, which cannot be saved for backward; "
                "clone() it first"
            )
    if plan.needs_conversion:
        inputs, stats = NormInputs(*inputs), RunningStats(*stats)
        if plan.is_empty:
            return compute_output(inputs, stats, plan)
        inputs, stats = _cast_operands(inputs, stats, plan.config.training)
    return apply(plan, stats, *inputs)


def name_arguments(inputs: Any, stats: Any, *config_fields: Any) -> tuple[Any, ...]:
    return NormInputs(*inputs), RunningStats(*stats), NormConfig(*config_fields)


def _decompose(*arguments: Any) -> Tensor:
    inputs, stats, config = name_arguments(*arguments)
    plan = make_launch_plan(inputs, stats, config)
    check_same_device(plan.op, **dict(zip(TENSOR_NAMES, (*inputs, *stats), strict=False)))
    if is_grad_enabled():
        _check_stats_are_constant(plan.op, stats.running_mean, stats.running_var)
    return compute_output(inputs, stats, plan)


# Each binder gives an operator's signature to a function that takes what `name_arguments` does.


def _bind_batch_norm(run: Function) -> Function:
    def call(
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        alpha: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        inputs = x, residual, None, weight, bias, alpha, None
        stats = running_mean, running_var, None, momentum
        return run(inputs, stats, "batch", 0, training, momentum is None, eps)

    return call


def _bind_group_norm(run: Function) -> Function:
    def call(
        x: Tensor,
        groups: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        alpha: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        inputs = x, residual, None, weight, bias, alpha, None
        return run(inputs, (None, None, None, 0.0), "group", groups, True, False, eps)

    return call


def _bind_norm_chain(run: Function) -> Function:
    """Exported programs store this schema, so its parameter names cannot change."""
    relu = ActivationKind.RELU.value

    def call(
        x: Tensor,
        residual: Tensor | None,
        shift: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        alpha: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        batches: Tensor | None,
        momentum: float | None,
        kind: str,
        groups: int,
        training: bool,
        eps: float,
        slope: float,
        rectifies: bool,
        activates_first: bool,
        dtype: torch.dtype | None,
        activation: int = 0,
    ) -> Tensor:
        inputs = x, residual, shift, weight, bias, alpha, None
        stats = running_mean, running_var, batches, momentum
        norm = kind, groups, training, momentum is None
        activation = relu if rectifies else activation
        return run(inputs, stats, *norm, eps, activation, slope, activates_first, dtype)

    return call


BINDERS: dict[Any, Function] = {}  # by operator


def _define_norm_op(schema: str, bind: Function) -> Function:
    function = define_public_op(schema, kernels=bind(_run_kernel), decomposition=bind(_decompose))
    packet = getattr(torch.ops.paddle_ops, schema.partition("(")[0])
    BINDERS[packet] = BINDERS[packet.default] = bind
    return function


batch_norm_prelu = _define_norm_op(
    "batch_norm_prelu(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight, "
    "Tensor? bias, bool training, float momentum, float eps, Tensor? alpha=None, "
    "Tensor? residual=None) -> Tensor",
    _bind_batch_norm,
)
group_norm_prelu = _define_norm_op(
    "group_norm_prelu(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, "
    "Tensor? alpha=None, Tensor? residual=None) -> Tensor",
    _bind_group_norm,
)
norm_chain = _define_norm_op(
    "norm_chain(Tensor x, Tensor? residual, Tensor? shift, Tensor? weight, Tensor? bias, "
    "Tensor? alpha, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? batches, "
    "float? momentum, str kind, int groups, bool training, float eps, float slope, bool rectifies, "
    "bool activates_first, ScalarType? dtype, int activation=0) -> Tensor",
    _bind_norm_chain,
)
