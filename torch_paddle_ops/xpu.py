"""A CPU emulation of Paddle's reduce plugin for Baidu's Kunlun XPU2 (not Intel's torch.xpu).

It lets every dispatch branch be tested, and the rounding be predicted, without the card. It has
not been compared with one.
"""

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .ops import reduce
from .ops.fast_path import can_use_kernel
from .ops.kernels import define_kernel_op
from .ops.registry import define_custom_op

__all__ = [
    "Context",
    "Error",
    "Record",
    "Status",
    "emulate",
    "fast_reduce_max",
    "fast_reduce_mean",
    "fast_reduce_min",
    "fast_reduce_sum",
    "fast_reduce_tiny",
]

_OPS = tuple(reduce.LIBRARY)  # by op_type
_ENTRY_DTYPES = {
    "sum": (torch.float32, torch.float16, torch.int32, torch.int64, torch.int8),
    "mean": (torch.float32, torch.float16),
    "max": (torch.float32, torch.int32, torch.int64),
    "min": (torch.float32,),
}
_LIBRARY_OPS = {
    torch.int8: ("sum",),
    torch.int32: ("sum", "max", "min"),
    torch.int64: ("sum", "max", "min"),
}

_tiny_kernel = define_kernel_op("xpu_reduce_tiny(Tensor x, int op_type, int clusters) -> Tensor")


class Status(enum.IntEnum):
    INVALID_PARAM = 1
    NOT_IMPLEMENT = 4


INVALID_PARAM, NOT_IMPLEMENT = Status


class Error(RuntimeError):
    """The plugin returned the error code `status`."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status

    def __str__(self) -> str:
        return f"{self.status.name}: {self.args[1]}"


class Record(NamedTuple):
    op: str
    branch: str  # "tiny" or "library"
    shape: tuple[int, ...]
    dtype: torch.dtype
    axes: tuple[int, ...]


@dataclass
class Context:
    """An emulated device. Each successful call appends a Record to `trace`."""

    device: str = "xpu2"
    clusters: int = 8
    trace: list[Record] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.device not in ("xpu1", "xpu2", "xpu3"):
            raise ValueError(
                f"xpu.Context: device is {self.device!r}; expected 'xpu1', 'xpu2' or 'xpu3'"
            )
        if not isinstance(self.clusters, int) or not 0 < self.clusters < 2**31:
            raise ValueError(
                f"xpu.Context: clusters is {self.clusters!r}; expected a positive 32-bit integer"
            )


class _TinyReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, op: str, clusters: int) -> Tensor:
        out = x.new_empty(x.shape[:-1])
        rows = x.contiguous().view(-1, x.shape[-1])
        out.view(-1).copy_(_tiny_kernel(rows, _OPS.index(op), clusters))
        ctx.arguments = op, x.shape
        if op in ("max", "min"):
            ctx.save_for_backward(x, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        op, shape = ctx.arguments
        axes = (len(shape) - 1,)
        return reduce.decompose_backward(op, grad, shape, axes, ctx.saved_tensors), None, None


def _run_library(ctx: Context, op: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    out = reduce.LIBRARY[op](x, axes).to(x.dtype)
    ctx.trace.append(Record(op, "library", tuple(x.shape), x.dtype, axes))
    return out


def _check_context(ctx: Context | None, x: Tensor) -> Context:
    if not isinstance(ctx, Context):
        raise Error(INVALID_PARAM, f"ctx is {ctx!r}; expected an xpu.Context")
    if not x.is_cpu:
        raise Error(INVALID_PARAM, f"x is on {x.device}; the emulation takes CPU tensors")
    return ctx


def fast_reduce_tiny(ctx: Context | None, x: Tensor, op_type: int) -> Tensor:
    """Reduces the last axis. `op_type` is 0 for sum, 1 for mean, 2 for max and 3 for min."""
    if x.dim() == 0 or not 0 < x.numel() < 2**31:
        raise Error(
            INVALID_PARAM,
            f"x has shape {list(x.shape)}; expected an axis, and 1 to 2^31 - 1 elements",
        )
    ctx = _check_context(ctx, x)
    if ctx.device != "xpu2":
        raise Error(NOT_IMPLEMENT, f"the device is {ctx.device}; the tiny kernel needs xpu2")
    op = dict(enumerate(_OPS)).get(op_type)
    axes, length = (x.dim() - 1,), x.shape[-1]
    if op and op in _LIBRARY_OPS.get(x.dtype, ()):
        return _run_library(ctx, op, x, axes)
    if not op or x.dtype not in (torch.float32, torch.float16) or length > reduce.MAX_ROW_LENGTH:
        raise Error(
            NOT_IMPLEMENT,
            f"op_type {op_type} on {x.dtype} rows of {length}; the tiny kernel takes op_type "
            f"0 to 3 on float32 and float16 rows of at most {reduce.MAX_ROW_LENGTH}",
        )
    out = _TinyReduce.apply(x, op, ctx.clusters)
    ctx.trace.append(Record(op, "tiny", tuple(x.shape), x.dtype, axes))
    return out


def _fast_reduce(op: str, ctx: Context | None, x: Tensor, rdims: Sequence[int]) -> Tensor:
    if x.dtype not in _ENTRY_DTYPES[op]:
        raise TypeError(
            f"fast_reduce_{op}: x has dtype {x.dtype}; expected one of {_ENTRY_DTYPES[op]}"
        )
    if not isinstance(rdims, Sequence):
        raise TypeError(f"fast_reduce_{op}: rdims is {rdims!r}; expected a list of axes")
    if x.dim() > 0 and list(rdims) == [x.dim() - 1] and x.shape[-1] <= reduce.MAX_ROW_LENGTH:
        return fast_reduce_tiny(ctx, x, _OPS.index(op))
    ctx = _check_context(ctx, x)
    try:
        axes = reduce.normalize_axes(op, x.shape, x.dtype, rdims)
    except reduce.AxisError as error:
        raise Error(INVALID_PARAM, str(error)) from None
    return _run_library(ctx, op, x, axes)


def fast_reduce_sum(ctx: Context | None, x: Tensor, rdims: Sequence[int]) -> Tensor:
    return _fast_reduce("sum", ctx, x, rdims)


def fast_reduce_mean(ctx: Context | None, x: Tensor, rdims: Sequence[int]) -> Tensor:
    return _fast_reduce("mean", ctx, x, rdims)


def fast_reduce_max(ctx: Context | None, x: Tensor, rdims: Sequence[int]) -> Tensor:
    return _fast_reduce("max", ctx, x, rdims)


def fast_reduce_min(ctx: Context | None, x: Tensor, rdims: Sequence[int]) -> Tensor:
    return _fast_reduce("min", ctx, x, rdims)


def _raise_unsupported(op: str) -> NoReturn:
    raise RuntimeError(
        f"reduce_{op}: xpu.emulate runs eager calls on ordinary tensors only; it does not work "
        "under torch.compile, export, tracing, torch.func or forward mode"
    )


@define_custom_op("xpu_refuse(Tensor x, str op) -> Tensor")
def _raise_while_compiling(x: Tensor, op: str) -> Tensor:
    """On a `raise` in traced code, Dynamo would run the caller uncompiled."""
    _raise_unsupported(op)


def _run_emulated(
    ctx: Context, op: str, x: Tensor, axis: Sequence[int] | None = None, keepdim: bool = False
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _raise_while_compiling(x, op)
    if not can_use_kernel(x):
        _raise_unsupported(op)
    axes = reduce.normalize_axes(op, x.shape, x.dtype, axis)
    if op == "sum" and not (x.is_floating_point() or x.is_complex()):
        x = x.long()
    has_entry_point = x.dtype in _ENTRY_DTYPES[op] and x.numel() > 0
    out = _fast_reduce(op, ctx, x, axes) if has_entry_point else _run_library(ctx, op, x, axes)
    return out.reshape([1 if d in axes else n for d, n in enumerate(x.shape)]) if keepdim else out


_PACKETS = {getattr(torch.ops.paddle_ops, f"reduce_{op}"): op for op in _OPS}
_OP_NAMES = _PACKETS | {packet.default: op for packet, op in _PACKETS.items()}


class _EmulationMode(TorchFunctionMode):
    """Intercepts the reductions. Under a mode, functions and layers call them through torch.ops."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _OP_NAMES:
            x = args[0] if args else kwargs.get("x")
            if isinstance(x, Tensor) and x.is_cpu:
                return _run_emulated(self.ctx, _OP_NAMES[func], *args, **kwargs)
        return func(*args, **kwargs)


@contextmanager
def emulate(ctx: Context) -> Iterator[Context]:
    """Runs this thread's paddle_ops.reduce_* on CPU tensors through the emulation."""
    if not isinstance(ctx, Context):
        raise Error(INVALID_PARAM, f"ctx is {ctx!r}; expected an xpu.Context")
    with _EmulationMode(ctx):
        yield ctx
