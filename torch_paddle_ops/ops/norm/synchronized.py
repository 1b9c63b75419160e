"""Runs a batch norm across ranks: the kernels' phases, with one collective in each direction.

It takes two autograd nodes. `SyncStatistics` has both collectives, and only the inputs that
PyTorch's layer would have. `SyncNormalize` has the fused sum and activation. So each collective
runs exactly when that layer's would, also relative to DDP's reductions of the other gradients.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..._compat.core import get_direct_apply
from ..operands import cast, get_compute_dtype, to_strided
from . import collectives, phases
from .autograd import _make_output_mask
from .config import (
    TENSOR_NAMES,
    NormConfig,
    NormInputs,
    NormPlan,
    RunningStats,
    TensorMetadata,
    make_plan_from_metadata,
)
from .kernels import get_saved_sizes


def make_sync_plan(inputs: NormInputs, stats: RunningStats, config: NormConfig) -> NormPlan:
    """A plan for any batch size, since a rank may have one value per channel, or none."""
    tensors = *inputs, stats.running_mean, stats.running_var, stats.num_batches_tracked

    def get_metadata(name: str, tensor: Tensor | None) -> TensorMetadata | None:
        if name in ("weight", "bias"):  # see _fill_affine
            shape = inputs.x.shape[1:2] if tensor is None else tensor.shape
            return shape, get_compute_dtype(inputs.x.dtype)
        if tensor is None:
            return None
        return (2, *tensor.shape[1:]) if name in ("x", "residual") else tensor.shape, tensor.dtype

    return make_plan_from_metadata([*map(get_metadata, TENSOR_NAMES, tensors)], *config)


@dataclass(slots=True)
class SyncCall:
    """What the two nodes of one call share."""

    plan: NormPlan
    group: Any
    local_count: int  # of elements per channel
    local_statistics: Any = None
    gradient_scales: Any = None
    pending: Any = None  # between the backward phases: BackwardInputs and the residual's gradient


class SyncResult(NamedTuple):
    call: SyncCall
    mean: Tensor  # without input_bias
    variance: Tensor


class NoSecondDerivative(torch.autograd.Function):
    """once_differentiable would not raise if grad_output needs no gradient, as after a `sum`."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Any) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise NotImplementedError(
            "paddle_ops: the second derivative of a synchronized SyncBatchNorm is not implemented"
        )


def _forbid_second_derivative(gradients: Any, *sources: Any) -> Any:
    if not torch.is_grad_enabled():
        return gradients
    return [
        each if each is None else NoSecondDerivative.apply(each, *sources) for each in gradients
    ]


def _reduce_gradients(call: SyncCall, needs_grad: NormInputs, *tensors: Any) -> NormInputs:
    """The reduction phase. `tensors` are x, residual, saved, and one or two output gradients."""
    # Their history would make `call` a part of a reference cycle.
    values: list[Any] = [each if each is None else each.detach() for each in tensors]
    x, residual, saved, grad, *second = values
    computes_residual = call.plan.activation is not None or bool(second)
    needs_residual = needs_grad.residual and computes_residual
    requested = needs_grad._replace(x=True, residual=needs_residual, weight=True, bias=True)
    inputs = phases.BackwardInputs(grad, x, residual, saved, _make_output_mask(*requested), *second)
    reduced, _ = phases.reduce_gradients(inputs, call.plan)
    call.pending = inputs, reduced.residual
    return reduced if computes_residual else reduced._replace(residual=grad)


@torch.no_grad()
def _apply_gradients(
    call: SyncCall, grad_bias: Tensor, grad_weight: Tensor, needs_x: bool, needs_input_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The collective and the apply phase. Returns the gradients of x and input_bias."""
    inputs, grad_residual = call.pending
    coefficients = collectives.merge_gradients(
        grad_bias, grad_weight, call.gradient_scales, call.group
    )
    grad_x, grad_input_bias = None, None
    if needs_x:
        inputs = inputs._replace(output_mask=_make_output_mask(*NormInputs(x=True)))
        reduced = NormInputs(None, residual=grad_residual)
        grad_x = phases.apply_gradients(inputs, reduced, coefficients, call.plan).x
    if needs_input_bias:  # the sum of this rank's grad_x. Only the sum over all ranks is 0.
        mean, variance, _, weight, *_ = inputs.saved.split_with_sizes(get_saved_sizes(inputs.x, 0))
        scale = weight * (variance + call.plan.config.eps).rsqrt_()
        mean_term = torch.addcmul(coefficients[0], coefficients[1], call.local_statistics[0] - mean)
        grad_input_bias = torch.add(scale * grad_bias, mean_term, alpha=call.local_count)
    return grad_x, grad_input_bias


class SyncStatistics(torch.autograd.Function):
    """Returns the mean and variance. Their gradients stand for those of bias and weight."""

    @staticmethod
    def forward(
        ctx: Any, call: SyncCall, stats: Any, x: Tensor, input_bias: Any, weight: Any, bias: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.call, count = call, call.local_count
        if count:
            call.local_statistics = phases.compute_statistics(NormInputs(x), call.plan)
        else:
            call.local_statistics = x.new_zeros(2, x.shape[1], dtype=get_compute_dtype(x.dtype))
        rank = collectives.RankStatistics(call.local_statistics, input_bias, call.plan.config.eps)
        mean, variance, call.gradient_scales = collectives.merge_statistics(
            rank, count, weight, RunningStats(*stats), call.group
        )
        return mean, variance

    @staticmethod
    def backward(ctx: Any, grad_bias: Tensor, grad_weight: Tensor) -> Any:
        call, (_, _, *needs_grad) = ctx.call, ctx.needs_input_grad
        gradients: Any = None, None
        if call.local_count == 0:  # autograd has passed zeros. PyTorch's layer gives no gradient.
            if any(needs_grad[:2]):
                collectives.merge_gradients(grad_bias, grad_weight, None, call.group)
            return (None,) * len(ctx.needs_input_grad)
        if any(needs_grad[:2]):
            gradients = _apply_gradients(call, grad_bias, grad_weight, *needs_grad[:2])
        call.pending = None
        gradients = *_forbid_second_derivative(gradients, grad_bias), grad_weight, grad_bias
        pairs = zip(gradients, needs_grad, strict=True)
        return None, None, *(gradient if is_needed else None for gradient, is_needed in pairs)


def _fill_affine(inputs: NormInputs, like: Tensor) -> NormInputs:
    """The ranks exchange the gradients of weight and bias, so both must exist, unrounded."""
    weight = torch.ones_like(like) if inputs.weight is None else cast(inputs.weight, like.dtype)
    bias = torch.zeros_like(like) if inputs.bias is None else cast(inputs.bias, like.dtype)
    return inputs._replace(weight=weight, bias=bias)


class SyncNormalize(torch.autograd.Function):
    """Autograd tracks `fused_inputs`: the fields of `inputs` that SyncStatistics lacks."""

    @staticmethod
    def forward(
        ctx: Any,
        call: SyncCall,
        inputs: NormInputs,
        mean: Tensor,
        variance: Tensor,
        *fused_inputs: Any,
    ) -> Any:
        ctx.call, plan, saved = call, call.plan, None
        if call.local_count:
            out, saved = phases.apply_statistics(_fill_affine(inputs, mean), mean, variance, plan)
        else:
            out = torch.empty_like(inputs.x, dtype=plan.config.dtype)
        residual = out if plan.config.saves_output else inputs.residual if plan.activation else None
        ctx.save_for_backward(inputs.x, residual, saved, mean)
        ctx.parameters = NormInputs(*fused_inputs)._replace(residual=None)
        ctx.set_materialize_grads(False)
        return (out, out.detach()) if plan.config.returns_output_alias else out

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Any:
        call, (x, residual, saved, mean) = ctx.call, ctx.saved_tensors
        needs_grad = NormInputs(*ctx.needs_input_grad[4:])
        # The other ranks wait for the collective even if no gradient arrives here.
        grads = [to_strided(each) for each in grad_outputs if each is not None]
        grads = grads or [torch.zeros_like(x, dtype=call.plan.config.dtype)]
        if call.local_count:
            reduced = _reduce_gradients(call, needs_grad, x, residual, saved, *grads)
        else:
            zeros = (each if each is None else torch.zeros_like(each) for each in ctx.parameters)
            reduced = NormInputs(*zeros)._replace(residual=grads[0])
        if not ctx.needs_input_grad[2]:  # there is no SyncStatistics node
            call.pending = None
        pairs = zip((reduced.bias, reduced.weight, *reduced), ctx.needs_input_grad[2:], strict=True)
        gradients = [gradient if is_needed else None for gradient, is_needed in pairs]
        sources = *grads, mean, residual, *ctx.parameters
        return None, None, *_forbid_second_derivative(gradients, *sources)


_apply_statistics, _apply_normalize = map(get_direct_apply, (SyncStatistics, SyncNormalize))


def synchronize_statistics(plan: NormPlan, group: Any, stats: Any, *operands: Any) -> SyncResult:
    """`operands` are x, input_bias, weight and bias. It updates the running statistics."""
    shape = operands[0].shape
    call = SyncCall(plan, group, shape[0] * math.prod(shape[2:]))
    return SyncResult(call, *_apply_statistics(call, stats, *operands))


def normalize(result: SyncResult, *operands: Any) -> Any:
    """`operands` are the fields of NormInputs, with the values that the statistics came from."""
    inputs = NormInputs(*operands)
    fused_inputs = inputs._replace(x=None, input_bias=None, weight=None, bias=None)
    return _apply_normalize(result.call, inputs, result.mean, result.variance, *fused_inputs)
