"""The table of activations that the norm kernels apply."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

aten = torch.ops.aten


class ActivationKind(IntEnum):
    """The values are those of ActivationKind in csrc. Exported programs store them."""

    PRELU = 0  # the slope is `alpha`, or else `negative_slope`, where 1 means no activation
    RELU = 1
    RELU6 = 2
    HARDSWISH = 3
    SILU = 4
    GELU = 5
    TANH_GELU = 6
    ELU = 7  # `negative_slope` is its alpha


class Activation(NamedTuple):
    layers: Mapping[str, type[nn.Module]]  # by the name of the op in graph/op_table.py
    forward: Callable[[Tensor, Any], Tensor]  # takes z and the slope
    backward: Callable[[Tensor, Any, Any], Tensor]  # takes grad_output, z or its mask, the slope
    # For a derivative with two values: True where it is 1. Backward can then use forward's mask.
    get_mask: Callable[[Tensor], Tensor] | None = None
    slope_name: str | None = None  # of the layer's attribute, and of the op's parameter
    settings: Mapping[str, Any] = {}  # the values that other attributes or parameters must have

    def get_slope(self, source: Any) -> Any:
        """Takes a layer or a call's arguments. Returns None if they have other settings."""
        if any(getattr(source, name, value) != value for name, value in self.settings.items()):
            return None
        return getattr(source, self.slope_name) if self.slope_name else 1.0


def _apply_slope(values: Tensor, mask: Tensor, slope: Tensor | float) -> Tensor:
    if isinstance(slope, Tensor):
        return values * torch.where(mask, 1, slope)
    return torch.where(mask, values, values * slope)


def _apply_zero(values: Tensor, mask: Tensor, slope: Any) -> Tensor:
    return torch.where(mask, values, 0)


def _differentiate_silu(grad: Tensor, z: Tensor, slope: Any) -> Tensor:
    sigmoid = z.sigmoid()  # aten.silu_backward has no derivative
    return grad * sigmoid * (1 + z * (1 - sigmoid))


def _make_gelu(approximate: str) -> Activation:
    differentiate = partial(aten.gelu_backward, approximate=approximate)
    return Activation(
        {"gelu": nn.GELU},
        lambda z, _: functional.gelu(z, approximate=approximate),
        lambda grad, z, _: differentiate(grad, z),
        settings={"approximate": approximate},
    )


ACTIVATIONS = {
    ActivationKind.PRELU: Activation(
        {"leaky_relu": nn.LeakyReLU},
        lambda z, slope: _apply_slope(z, z > 0, slope),
        _apply_slope,
        lambda z: z > 0,
        slope_name="negative_slope",
    ),
    ActivationKind.RELU: Activation(
        {"relu": nn.ReLU},
        lambda z, _: torch.where(z <= 0, 0, z),
        _apply_zero,
        lambda z: ~(z <= 0),
    ),
    ActivationKind.RELU6: Activation(
        {"relu6": nn.ReLU6, "hardtanh": nn.Hardtanh},
        lambda z, _: torch.where(z <= 0, 0, torch.where(z >= 6, 6, z)),
        _apply_zero,
        lambda z: ~((z <= 0) | (z >= 6)),
        settings={"min_val": 0, "max_val": 6},
    ),
    ActivationKind.HARDSWISH: Activation(
        {"hardswish": nn.Hardswish},
        lambda z, _: functional.hardswish(z),
        lambda grad, z, _: aten.hardswish_backward(grad, z),
    ),
    ActivationKind.SILU: Activation(
        {"silu": nn.SiLU}, lambda z, _: functional.silu(z), _differentiate_silu
    ),
    ActivationKind.GELU: _make_gelu("none"),
    ActivationKind.TANH_GELU: _make_gelu("tanh"),
    ActivationKind.ELU: Activation(
        {"elu": nn.ELU},
        functional.elu,
        lambda grad, z, alpha: aten.elu_backward(grad, alpha, 1, 1, False, z),
        slope_name="alpha",
        settings={"scale": 1, "input_scale": 1},
    ),
}
# Only these can come before a norm, or run inside a depthwise convolution.
LINEAR_KINDS = ActivationKind.PRELU, ActivationKind.RELU
_ROWS_BY_KEY: dict[Any, list[tuple[int, Activation]]] = {}
for _kind, _row in ACTIVATIONS.items():
    for _key in *_row.layers, *_row.layers.values():
        _ROWS_BY_KEY.setdefault(_key, []).append((_kind.value, _row))


def identify_activation(key: Any, source: Any) -> tuple[int, Any] | None:
    """The kind and slope for an op's name and its arguments, or for a class and its instance."""
    for kind, row in _ROWS_BY_KEY.get(key, ()):
        if (slope := row.get_slope(source)) is not None:
            return kind, slope
    return None
