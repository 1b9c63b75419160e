"""An in-place PReLU, which saves only its output and one mask bit for each element.

Backward reads the branch from the mask and, on the alpha branch, x from output / slope.
"""

from typing import Any

import torch
from torch import Tensor

from .._compat.core import get_direct_apply, has_saved_tensor_hooks
from . import prelu
from .fast_path import can_use_backward_kernel, make_dispatcher
from .history import restore_parameter
from .inplace_checks import check_writable, clone_if_aliased, write_back
from .operands import cast, get_compute_dtype

MIN_SLOPE = 2.0**-60  # clamp_slope in csrc/ops/prelu.h


def _unpack_mask(mask: Tensor, out: Tensor) -> Tensor:
    """The mask as booleans of the output's shape. Its bits follow the output's memory order."""
    bits = mask.unsqueeze(-1) >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
    return bits.flatten().bool().as_strided(out.shape, out.stride())


class _NoSecondDerivative(torch.autograd.Function):
    """Passes the recovered x on. Differentiating output / slope would cancel catastrophically."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError(
            "prelu: the slope's gradient of an in-place PReLU cannot be differentiated again, "
            "because the input was overwritten; use inplace=False"
        )


class PaddlePreluInplace(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, alpha: Tensor, axis: int, bias: Tensor | None, bias_axis: int
    ) -> Tensor:
        saved_alpha = alpha.clone()
        mask = prelu.inplace_kernel(x, alpha, axis, bias, bias_axis, True)
        ctx.mark_dirty(x)
        # Backward divides by the alpha that forward used, and reads no value of the bias.
        ctx.save_for_backward(x, saved_alpha, mask)
        ctx.operand_parameters = alpha, bias
        ctx.axes, ctx.strides = (axis, bias_axis), x.stride()
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (out, alpha, mask), (live_alpha, bias) = ctx.saved_tensors, ctx.operand_parameters
        axis, bias_axis = ctx.axes
        if out.stride() != ctx.strides:  # a hook on this saved tensor has changed the layout
            out = out.new_empty_strided(out.shape, ctx.strides).copy_(out)
        if not can_use_backward_kernel(grad, out, alpha):
            alpha = restore_parameter(ctx, live_alpha, alpha.flatten())
            slope = prelu.broadcast_parameter(out, alpha, axis)
            slope = torch.where(slope < 0, slope.clamp(max=-MIN_SLOPE), slope.clamp(min=MIN_SLOPE))
            x = cast(out, get_compute_dtype(out.dtype)) / slope
            x = _NoSecondDerivative.apply(x) if x.requires_grad else x
            return prelu.decompose_backward(ctx, grad, x, _unpack_mask(mask, out), out, alpha, bias)
        grad_x, grad_alpha, grad_bias = prelu.backward_kernel(
            grad, out, alpha, axis, bias, bias_axis, mask, prelu.get_output_mask(ctx)
        )
        return grad_x, grad_alpha, None, grad_bias, None


apply_with_grad = get_direct_apply(PaddlePreluInplace)


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or x.permute(x.dim_order()).is_contiguous()


def _mutate_with_grad(
    x: Tensor, alpha: Tensor, axis: int, bias: Tensor | None, bias_axis: int
) -> Tensor:
    check_writable("prelu", x, True)
    alpha = clone_if_aliased(alpha, x)
    # float16 has too little range to recover x. Under saved-tensor hooks autograd checks no
    # versions, so a later write to the output would go unnoticed into the slope's gradient.
    if x.dtype != torch.float16 and _is_dense(x) and not has_saved_tensor_hooks():
        return apply_with_grad(x, alpha, axis, bias, bias_axis)
    return write_back(x, prelu.apply_with_grad(x.clone(), alpha, axis, bias, bias_axis))


def _mutate_no_grad(x: Tensor, *operands: Any) -> Tensor:
    check_writable("prelu", x, False)
    prelu.inplace_kernel(x, *operands, False)
    torch.autograd.graph.increment_version(x)
    return x


_run_inplace = prelu.make_kernel_call(_mutate_with_grad, _mutate_no_grad)


def _run_kernel(
    x: Tensor, alpha: Tensor, mode: str | None, data_format: str, bias: Tensor | None
) -> Tensor:
    # The kernels cannot write through a lazy negation.
    return (_run_through_copy if x.is_neg() else _run_inplace)(x, alpha, mode, data_format, bias)


def _run_through_copy(
    x: Tensor, alpha: Tensor, mode: str | None, data_format: str, bias: Tensor | None
) -> Tensor:
    return _copy_back(x, prelu.prelu(x.clone(), alpha, mode, data_format, bias))


@torch.fx.wrap  # pickled fx graphs import it by this name
def _copy_back(x: Tensor, out: Tensor) -> Tensor:
    return x.copy_(out) if out.dtype == x.dtype else out


# Returns x, unless autocast gives the result another dtype.
prelu_ = make_dispatcher(_run_kernel, _run_through_copy)
