"""The ops as layers. Their attributes are what pickles store, so those names stay."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from . import functional
from ._compat.core import BUFFERS, CHILDREN, PARAMETERS, get_member, get_shape, is_call_only_forward
from .ops.norm import norm_chain
from .ops.norm.activations import ActivationKind, identify_activation
from .ops.operands import CHANNELS_LAST, channels_last, to_python_number
from .ops.prelu import prelu
from .ops.prelu_inplace import prelu_

__all__ = ["Lerp", "NormPReLU", "PReLU", "Pow", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"]


class PReLU(torch.nn.PReLU):
    """torch.nn.PReLU on our kernels, with the same state dict.

    A shape for `num_parameters` gives a slope to each element of a sample. `inplace=True`
    overwrites the input and keeps only the output; docs/fusion.md states its accuracy.
    Paddle's `name` is ignored.
    """

    mode: str | None

    def __init__(
        self,
        num_parameters: int | Sequence[int] = 1,
        init: float = 0.25,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        data_format: str = "NCHW",
        inplace: bool = False,
        name: str | None = None,
    ) -> None:
        channels_last("PReLU", data_format)
        size: Any = num_parameters  # the base class passes it to torch.empty, which takes a shape
        if is_per_element := isinstance(size, Sequence):
            size = tuple(size)
        super().__init__(size, init, device, dtype)
        self.mode = "element" if is_per_element else None
        self.data_format = data_format
        self.inplace = inplace

    def forward(self, input: Tensor) -> Tensor:
        if is_scripting():
            x = input.clone() if self.inplace else input
            out = torch.ops.paddle_ops.prelu(x, self.weight, self.mode, self.data_format)
            return input.copy_(out) if self.inplace and out.dtype == input.dtype else out
        else:
            state = self.__dict__  # Module's __getattr__ slows every attribute down
            weight = state[PARAMETERS].get("weight")
            weight = self.weight if weight is None else weight
            run = prelu_ if state["inplace"] else prelu
            return run(input, weight, state["mode"], state["data_format"], None)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        text += f", data_format={self.data_format!r}" if self.data_format != "NCHW" else ""
        return text + (", inplace=True" if self.inplace else "")

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Also takes Paddle's key, its arrays, and its shapes with extra axes of size 1."""
        key = prefix + "weight"
        if key not in state_dict and prefix + "_weight" in state_dict:
            state_dict[key] = torch.as_tensor(state_dict.pop(prefix + "_weight"))
        stored = state_dict.get(key)
        if isinstance(stored, Tensor) and stored.dtype == torch.uint16:
            # NumPy has no bfloat16, so Paddle stores its bits.
            stored = state_dict[key] = stored.view(torch.bfloat16)
        if isinstance(stored, Tensor) and _get_squeezed_shape(stored) == _get_squeezed_shape(
            self.weight
        ):
            is_same = stored.shape == self.weight.shape
            state_dict[key] = stored if is_same else stored.reshape(self.weight.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _get_squeezed_shape(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


# Each norm's kind, and the ranks that it takes. An instance norm's lower one has no batch axis.
_NORMS: dict[type, tuple[str, Sequence[int]]] = {
    torch.nn.BatchNorm1d: ("batch", (2, 3)),
    torch.nn.BatchNorm2d: ("batch", (4,)),
    torch.nn.BatchNorm3d: ("batch", (5,)),
    torch.nn.InstanceNorm1d: ("instance", (2, 3)),
    torch.nn.InstanceNorm2d: ("instance", (3, 4)),
    torch.nn.InstanceNorm3d: ("instance", (4, 5)),
    torch.nn.GroupNorm: ("group", ()),
}
_PRELU = ActivationKind.PRELU.value


class NormPReLU(torch.nn.Module):
    """forward(x, residual=None) is activation(norm(x) + residual), as one op.

    That takes PyTorch's own batch, instance or group norm, and a PReLU, ReLU, LeakyReLU, ReLU6,
    Hardswish, SiLU, GELU, ELU or None. A child of another class, or with hooks, is called as usual.
    """

    def __init__(self, norm: torch.nn.Module, activation: torch.nn.Module | None = None) -> None:
        super().__init__()
        if not isinstance(norm, torch.nn.Module):
            raise TypeError(f"NormPReLU: norm is {norm!r}; expected a layer")
        if not isinstance(activation, torch.nn.Module | None):
            raise TypeError(f"NormPReLU: activation is {activation!r}; expected a layer or None")
        self.norm, self.activation = norm, activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not is_scripting():
            out = _run_fused_op(self, x, residual)
            if out is not None:
                return out
        x = self.norm(x)
        if residual is not None:
            x = x + residual
        return x if self.activation is None else self.activation(x)


def _get_activation_arguments(activation: Any) -> tuple[Any, float, int] | None:
    """Its alpha, negative_slope and kind, or None if the kernel cannot apply it."""
    cls = type(activation)
    if activation is None or not is_call_only_forward(activation):
        return None
    if cls is torch.nn.PReLU or (
        cls is PReLU and activation.mode is None and not CHANNELS_LAST[activation.data_format]
    ):
        return get_member(activation, PARAMETERS, "weight"), 1.0, _PRELU
    identified = identify_activation(cls, activation)
    return None if identified is None else (None, identified[1], identified[0])


def _get_running_stats(norm: Any, kind: str) -> tuple[Any, Any, Any, float | None, bool]:
    """The running mean and variance, counter, momentum and `training` of the norm's own forward."""
    if kind == "group":
        return None, None, None, 0.0, True
    mean = get_member(norm, BUFFERS, "running_mean")
    variance, momentum = get_member(norm, BUFFERS, "running_var"), norm.momentum
    if kind == "instance":
        return mean, variance, None, momentum or 0.0, norm.training or not norm.track_running_stats
    if not norm.training:
        return mean, variance, None, 0.0, mean is None and variance is None
    if not norm.track_running_stats:
        return None, None, None, 0.0, True
    batch_count = get_member(norm, BUFFERS, "num_batches_tracked")
    return mean, variance, batch_count, (momentum or 0.0) if batch_count is None else momentum, True


def _run_fused_op(layer: NormPReLU, x: Tensor, residual: Tensor | None) -> Tensor | None:
    """None where the norm must be called, if only to raise its own error or warning."""
    norm, activation = (
        get_member(layer, CHILDREN, "norm"),
        get_member(layer, CHILDREN, "activation"),
    )
    if type(norm) not in _NORMS or not is_call_only_forward(norm) or not isinstance(x, Tensor):
        return None
    kind, ranks = _NORMS[type(norm)]
    if kind != "group" and x.dim() not in ranks:
        return None
    is_unbatched = kind == "instance" and x.dim() == ranks[0]
    if kind == "instance" and get_shape(x)[0 if is_unbatched else 1] != norm.num_features:
        return None
    fused = _get_activation_arguments(activation)
    if is_unbatched:
        x, residual = x.unsqueeze(0), None if residual is None else residual.unsqueeze(0)
        # A PReLU's slopes lie along axis 1, which the channels then do not.
        fused = None if isinstance(activation, torch.nn.PReLU) else fused
    alpha, negative_slope, activation_kind = fused or (None, 1.0, _PRELU)
    mean, variance, batch_count, momentum, training = _get_running_stats(norm, kind)
    groups = norm.num_groups if kind == "group" else 0
    weight, bias = get_member(norm, PARAMETERS, "weight"), get_member(norm, PARAMETERS, "bias")
    tensors = x, residual, None, weight, bias, alpha, mean, variance, batch_count
    config = (
        kind,
        groups,
        training,
        norm.eps,
        negative_slope,
        False,
        False,
        None,
        activation_kind,
    )
    out = norm_chain(*tensors, momentum, *config)
    out = out.squeeze(0) if is_unbatched else out
    return activation(out) if fused is None and activation is not None else out


class _WithCoefficient(torch.nn.Module):
    """A layer whose `weight` is one value or one per channel, trainable or fixed."""

    default_init: float

    def __init__(
        self,
        num_parameters: int = 1,
        init: float | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        learnable: bool = True,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        num_parameters = to_python_number(num_parameters)
        self.init = self.default_init if init is None else to_python_number(init)
        if not isinstance(num_parameters, int) or num_parameters < 1:
            raise ValueError(
                f"{type(self).__name__}: num_parameters is {num_parameters!r}; "
                "expected 1 or the number of channels"
            )
        self.channels_last = channels_last(type(self).__name__, data_format)
        self.num_parameters = num_parameters
        self.learnable, self.data_format = learnable, data_format
        values = torch.empty(num_parameters, device=device, dtype=dtype)
        if learnable:
            self.weight = torch.nn.Parameter(values)
        elif num_parameters > 1:
            self.register_buffer("weight", values)
        else:  # a number takes the fast paths, and .half() does not round it
            self.weight = self._convert_number(self.init)
        self.reset_parameters()

    @staticmethod
    def _convert_number(init: float) -> Any:
        return float(init)

    def reset_parameters(self) -> None:
        if isinstance(self.weight, Tensor):
            torch.nn.init.constant_(self.weight, self.init)

    def extra_repr(self) -> str:
        return (
            f"num_parameters={self.num_parameters}, init={self.init}, learnable={self.learnable}, "
            f"data_format={self.data_format!r}"
        )


@torch.fx.wrap  # pickled fx graphs import it by this name
def _fitted(weight: Tensor, count: int, x: Tensor, y: Tensor, last: bool) -> Tensor:
    """The weight, ready to broadcast against x and y."""
    if count == 1:  # 0-d, so that it changes neither the result's rank nor its dtype
        return weight if x.dim() > 0 and x.dtype == weight.dtype else weight.reshape(())
    rank = max(x.dim(), y.dim())
    axis = -1 if last else 1 - rank
    if not torch.jit.is_tracing():
        has_channels = x.dim() >= -axis and rank >= 2 and x.size(axis) == count
        if not has_channels and not (y.dim() >= -axis and rank >= 2 and y.size(axis) == count):
            raise RuntimeError(
                f"the layer has {count} channels, which does not fit x of shape {list(x.shape)}; "
                f"expected that size on axis {-1 if last else 1}"
            )
    return weight if last else weight.view([-1] + [1] * (rank - 2))


class Lerp(_WithCoefficient):
    """forward(x, y) is x + weight * (y - x)."""

    default_init = 0.5

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        weight = self.weight if is_scripting() else get_member(self, PARAMETERS, "weight")
        if not isinstance(weight, float):
            weight = _fitted(weight, self.num_parameters, x, y, self.channels_last)
        return functional.lerp(x, y, weight)


class Pow(_WithCoefficient):
    """forward(x) is x ** weight."""

    default_init = 1.0

    @staticmethod
    def _convert_number(init: float) -> Any:
        return init if isinstance(init, int) else float(init)  # an int keeps integers exact

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight if is_scripting() else get_member(self, PARAMETERS, "weight")
        if not isinstance(weight, (int, float)):
            weight = _fitted(weight, self.num_parameters, x, x, self.channels_last)
        return functional.pow(x, weight)


class _Reduction(torch.nn.Module):
    def __init__(self, axis: int | Sequence[int] | None = None, keepdim: bool = False) -> None:
        super().__init__()
        self.axis = (list(axis) or None) if isinstance(axis, Sequence) else axis
        self.keepdim = keepdim

    def extra_repr(self) -> str:
        return f"axis={self.axis}, keepdim={self.keepdim}"


class ReduceSum(_Reduction):
    def forward(self, x: Tensor) -> Tensor:
        return functional.sum(x, self.axis, None, self.keepdim)


class ReduceMean(_Reduction):
    def forward(self, x: Tensor) -> Tensor:
        return functional.mean(x, self.axis, self.keepdim)


class ReduceMax(_Reduction):
    def forward(self, x: Tensor) -> Tensor:
        return functional.max(x, self.axis, self.keepdim)


class ReduceMin(_Reduction):
    def forward(self, x: Tensor) -> Tensor:
        return functional.min(x, self.axis, self.keepdim)
