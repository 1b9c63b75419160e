"""Each variant's implementation of a Case, as a function of its operands."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_paddle_ops import functional, nn

from .cases import REDUCTIONS, Case

Op = Callable[..., Tensor]
_TORCH_REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


def _get_scalar_arguments(case: Case) -> tuple[float, ...]:
    return (case.parameter,) if isinstance(case.parameter, int | float) else ()


def make_eager_op(case: Case) -> Op:
    if case.op in REDUCTIONS:
        reduction = _TORCH_REDUCTIONS[case.op]
        return lambda x: reduction(x, -1)
    function, scalars = getattr(torch, case.op), _get_scalar_arguments(case)
    if case.op == "prelu" and len(case.parameter) > 1:  # torch has no element mode
        return lambda x, a: torch.prelu(x.flatten(1), a.flatten().to(x.dtype)).view_as(x)
    if case.parameter_dtype and case.op != "pow" and not scalars:  # torch takes no mix of dtypes
        return lambda *args: function(*args[:-1], args[-1].to(args[0].dtype))
    return lambda *args: function(*args, *scalars)


def make_custom_op(case: Case) -> Op:
    """Calls torch.ops or the functional form, according to `case.interface`."""
    ops, scalars = torch.ops.paddle_ops, _get_scalar_arguments(case)
    if case.op in REDUCTIONS:
        uses_torch_ops = case.interface == "op"
        reduction = (
            getattr(ops, f"reduce_{case.op}") if uses_torch_ops else getattr(functional, case.op)
        )
        axis = [-1] if uses_torch_ops else -1
        return lambda x: reduction(x, axis)
    if case.interface == "op":
        function = getattr(ops, "elementwise_pow" if case.op == "pow" else case.op)
        function = function.Scalar if scalars else function
    else:
        function = getattr(functional, case.op)
    return lambda *args: function(*args, *scalars)


class _TorchLerp(torch.nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.lerp(x, y, self.weight)


class _TorchPow(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.pow(x, self.weight)


class _TorchReduction(torch.nn.Module):
    def __init__(self, op: str) -> None:
        super().__init__()
        self.reduction, self.axis = _TORCH_REDUCTIONS[op], -1

    def forward(self, x: Tensor) -> Tensor:
        return self.reduction(x, self.axis)


def make_layers(case: Case, operands: list[Tensor]) -> dict[str, torch.nn.Module]:
    """Returns our layer and torch's equivalent, if any. The last operand is their weight."""
    if case.op in REDUCTIONS:
        return {
            "custom_op": getattr(nn, f"Reduce{case.op.title()}")(-1),
            "eager": _TorchReduction(case.op),
        }
    layer_classes = {
        "prelu": (nn.PReLU, torch.nn.PReLU),
        "lerp": (nn.Lerp, _TorchLerp),
        "pow": (nn.Pow, _TorchPow),
    }
    layers = {
        name: layer_class()
        for name, layer_class in zip(("custom_op", "eager"), layer_classes[case.op], strict=True)
    }
    for layer in layers.values():
        layer.weight = operands[-1]
    if case.parameter_dtype or (case.op == "prelu" and len(case.parameter) > 1):
        del layers["eager"]
    return layers
