"""Max and average pools, and linear and nearest upsampling, on the resampling kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ..._compat.core import guard_or_false
from ...ops import resampling
from ...ops.fast_path import has_kernels
from ..heuristics import count_elements
from ..layout.memory_formats import has_size_one_dim
from ..lowering import call_python
from ..node_patterns import NO_KERNEL
from ..nodes import get_example_value, get_op_name, get_sizes
from ..op_table import get_arguments, get_targets
from ..output_dtypes import get_output_dtype
from ..types import FusionPattern, NodeMatch, NodePattern, PassContext, PatternMatch

# Of the larger side, by device, with and without replay. The CPU only emulates these kernels.
MIN_ELEMENT_COUNTS = {"cuda": (2**16, 2**21)}
MAX_AXIS_SIZE = 4096  # an axis's matrix is first built dense
MAX_TAP_COUNT = 1024  # of one thread
MAX_RATIO = 8  # up to which float32 gives nearest upsampling exact indices
MAX_WINDOW = 4, 8, 8  # within which a byte identifies a maximum

AxisFunction = Callable[[Tensor], Tensor]  # the operation on a [1, C, size] tensor


def _expand(argument: Any, rank: int) -> list[Any]:
    values = get_sizes(argument)
    return values * rank if len(values) == 1 else values


def _split_pool(arguments: Any, rank: int, is_max: bool) -> list[AxisFunction] | None:
    get = vars(arguments).get
    sizes, paddings = _expand(arguments.kernel_size, rank), _expand(arguments.padding, rank)
    strides = _expand(arguments.stride or sizes, rank)
    if get("divisor_override") is not None or set(get_sizes(get("dilation", 1))) != {1}:
        return None
    if is_max and any(size > limit for size, limit in zip(sizes, MAX_WINDOW[-rank:], strict=True)):
        return None
    options = {
        "ceil_mode": arguments.ceil_mode,
        "count_include_pad": get("count_include_pad", True),
    }
    return [
        partial(functional.avg_pool1d, kernel_size=size, stride=stride, padding=padding, **options)
        for size, stride, padding in zip(sizes, strides, paddings, strict=True)
    ]


def _split_interpolation(arguments: Any, sizes: list[tuple[int, int]]) -> list[AxisFunction] | None:
    if arguments.antialias or any(after < before for before, after in sizes):
        return None
    if arguments.scale_factor is not None:  # which otherwise differs from the ratio of the sizes
        factors = zip(_expand(arguments.scale_factor, len(sizes)), sizes, strict=True)
        if any(before * factor != after for factor, (before, after) in factors):
            return None
    if arguments.mode in ("bilinear", "trilinear"):
        options = {"mode": "linear", "align_corners": arguments.align_corners}
        return [partial(functional.interpolate, size=after, **options) for _, after in sizes]
    is_repetition = all(
        after % before == 0 and after <= before * MAX_RATIO for before, after in sizes
    )
    if arguments.mode in ("nearest", "nearest-exact") and is_repetition:
        return [partial(torch.repeat_interleave, repeats=b // a, dim=2) for a, b in sizes]
    return None


def _match_resampling(node: fx.Node, context: PassContext) -> NodeMatch | str:
    """The attributes are an AxisFunction for each spatial axis."""
    arguments, name, out = get_arguments(node), get_op_name(node), get_example_value(node)
    x = get_example_value(arguments.input)
    if not isinstance(out, Tensor) or not has_kernels(x) or (x.is_cuda and x.itemsize == 8):
        return NO_KERNEL
    if name != "interpolate" and x.dtype != out.dtype:
        return "autocast changes its dtype"
    if x.dim() not in (4, 5) or (name != "interpolate" and not name.endswith(f"{x.dim() - 2}d")):
        return "its input has no batch axis, or one spatial axis"
    sizes = [*zip(x.shape[2:], out.shape[2:], strict=True)]
    is_static = all(isinstance(size, int) for pair in sizes for size in pair)
    if not is_static or node.all_input_nodes != [arguments.input]:
        return "its sizes are not constants"
    tap_count = math.prod(2 * max(pair) // min(pair) for pair in sizes)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    fits = all(guard_or_false(0 < count < 2**31) for count in (extent, x.numel(), out.numel()))
    if not fits or tap_count > MAX_TAP_COUNT or max(map(max, sizes)) > MAX_AXIS_SIZE:
        return "it is too large for the kernel"
    if has_size_one_dim(x) or has_size_one_dim(out):
        return "a dimension has size 1"
    functions: Any
    if name == "interpolate":
        functions = _split_interpolation(arguments, sizes)
    elif name.startswith("adaptive"):
        functions = [partial(functional.adaptive_avg_pool1d, output_size=n) for _, n in sizes]
    else:
        functions = _split_pool(arguments, len(sizes), name.startswith("max"))
    if functions is None:
        return "the kernel does not have its options"
    return NodeMatch(node, (arguments.input,), tuple(functions))


RESAMPLING = NodePattern(
    [functional.interpolate, *get_targets("max_pool2d max_pool3d avg_pool2d adaptive_avg_pool2d")],
    _match_resampling,
    accepts_any_format=True,
)


def make_plan(match: NodeMatch, dtype: torch.dtype) -> resampling.ResamplePlan:
    node, x = match.node, get_example_value(match.inputs[0])
    identities = (torch.eye(size, dtype=torch.float64, device="cpu")[None] for size in x.shape[2:])
    matrices = [f(eye)[0] for f, eye in zip(match.attributes, identities, strict=True)]
    name, args = get_op_name(node), node.args[1:]
    function: Any = node.target
    call = partial(function, **{key: each for key, each in node.kwargs.items() if key != "input"})
    kinds = name != "interpolate", name.startswith("max")
    tables = resampling.make_tables([m.T for m in matrices], x), resampling.make_tables(matrices, x)
    return resampling.ResamplePlan(lambda x: call(x, *args), *tables, dtype, *kinds)


def _lower_match(match: PatternMatch) -> fx.Node:
    x, node = match.input_node, match.output_node
    is_pool = get_op_name(node) != "interpolate"
    dtype = get_example_value(node).dtype if is_pool else get_output_dtype(x, node)
    function = resampling.apply_with_grad if match.grad_enabled else resampling.apply_no_grad
    return call_python(
        match.context.graph, partial(function, make_plan(match[RESAMPLING], dtype)), x
    )


def _is_large(match: PatternMatch) -> bool:
    x, out = get_example_value(match.input_node), get_example_value(match.output_node)
    counts = MIN_ELEMENT_COUNTS.get(x.device.type)
    count = max(count_elements(x.shape), count_elements(out.shape))
    return counts is not None and count >= counts[not match.context.expects_replay]


PATTERNS = [
    FusionPattern(
        *(95, RESAMPLING, _lower_match),
        is_profitable=_is_large,
        is_enabled=lambda context, mode: not context.for_compiler,
    )
]
