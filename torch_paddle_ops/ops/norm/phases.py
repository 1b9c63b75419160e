"""The four phases of a norm in training, for callers that run other work between them.

Each takes a plan without `needs_conversion`. See "The norms" in docs/kernels.md.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ..kernels import define_kernel_op
from .config import GRADIENT_COUNT, NormInputs, NormPlan
from .kernels import BACKWARD_SCHEMA, INPUTS_SCHEMA, get_saved_sizes

_ACTIVATION_SCHEMA = "float negative_slope, int activation, bool activates_first"
_GRADIENTS_SCHEMA = ", ".join(["Tensor?"] * GRADIENT_COUNT)

_statistics = define_kernel_op(
    "norm_statistics(Tensor x, Tensor? input_bias, Tensor? alpha, int groups, "
    f"{_ACTIVATION_SCHEMA}) -> Tensor"
)
_apply = define_kernel_op(
    f"norm_apply({INPUTS_SCHEMA}, Tensor mean, Tensor variance, int dtype, bool contiguous, "
    f"int groups, float eps, {_ACTIVATION_SCHEMA}) -> (Tensor, Tensor)"
)
_backward_reduce = define_kernel_op(
    f"norm_backward_reduce({BACKWARD_SCHEMA}) -> ({_GRADIENTS_SCHEMA}, Tensor)"
)
_backward_apply = define_kernel_op(
    f"norm_backward_apply({BACKWARD_SCHEMA}, Tensor? grad_residual, Tensor mean_coefficients, "
    f"Tensor variance_coefficients) -> ({_GRADIENTS_SCHEMA})"
)


class BackwardInputs(NamedTuple):
    grad_output: Tensor
    x: Tensor
    residual: Tensor | None  # the output instead, if config.saves_output
    saved: Tensor
    output_mask: int  # a bit for each field of NormInputs
    second_grad_output: Tensor | None = None
    sample_scale: Tensor | None = None


def _get_backward_arguments(inputs: BackwardInputs, plan: NormPlan) -> tuple[Any, ...]:
    *tensors, output_mask, second_grad, sample_scale = inputs
    has_output = plan.config.saves_output
    return *tensors, has_output, output_mask, *plan.backward_arguments, second_grad, sample_scale


def compute_statistics(inputs: NormInputs, plan: NormPlan) -> Tensor:
    """Returns [2, group_count]: the mean, without a cancelled input_bias, and biased variance."""
    config = plan.config
    activation = config.negative_slope, int(config.activation), config.activates_first
    saved: Tensor = _statistics(
        inputs.x, inputs.input_bias, inputs.alpha, config.groups, *activation
    )
    group_count, *_ = get_saved_sizes(inputs.x, config.groups)
    return saved[: 2 * group_count].view(2, group_count)


def apply_statistics(
    inputs: NormInputs, mean: Tensor, variance: Tensor, plan: NormPlan
) -> tuple[Tensor, Tensor]:
    """Returns the output and `saved`. It updates no running statistics."""
    dtype, contiguous, groups, _training, *rest = plan.forward_arguments
    output, saved = _apply(*inputs, mean, variance, dtype, contiguous, groups, *rest)
    return output, saved


def reduce_gradients(inputs: BackwardInputs, plan: NormPlan) -> tuple[NormInputs, Tensor]:
    """Returns the gradients that need no coefficients, and the coefficients: [2, group_count]."""
    *grad_inputs, coefficients = _backward_reduce(*_get_backward_arguments(inputs, plan))
    return NormInputs(*grad_inputs), coefficients.view(2, -1)


def apply_gradients(
    inputs: BackwardInputs, grad_inputs: NormInputs, coefficients: Tensor, plan: NormPlan
) -> NormInputs:
    """Returns the `grad_inputs` of reduce_gradients(), with the remaining gradients filled in."""
    arguments = *_get_backward_arguments(inputs, plan), grad_inputs.residual, *coefficients
    pairs = zip(grad_inputs, NormInputs(*_backward_apply(*arguments)), strict=True)
    return NormInputs(*(applied if reduced is None else reduced for reduced, applied in pairs))
