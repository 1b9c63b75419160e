"""Recognizes a norm that a model computes by tensor arithmetic.

| norm | formula |
|---|---|
| frozen batch norm | `x * scale + (bias - mean * scale)`, with `scale = weight / sqrt(var + eps)` |
| global layer norm | `weight * (x - mean(x)) / sqrt(var(x) + eps) + bias`, over each whole sample |

Each `_match_…` function returns None for any other subgraph.
"""

import math
from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.nn import functional

from .._compat.core import guard_or_false
from .nodes import get_example_value, get_op_name, get_sizes
from .op_table import get_arguments, get_targets

_TARGETS = {
    *get_targets("add sub mul div truediv pow square sqrt rsqrt mean var"),
    *get_targets("sigmoid reshape view transpose"),
}


class NormFormula(NamedTuple):
    """Equals `function(x, **vectors, **settings)`, if x's channels are moved to axis 1."""

    function: Any
    x: fx.Node
    channel_axis: int
    vectors: dict[str, fx.Node]  # each may have extra axes of size 1
    settings: dict[str, Any]


def is_call(node: Any, *names: str) -> bool:
    """Whether it is an out-of-place call with one of these names."""
    is_known = isinstance(node, fx.Node) and node.op.startswith("call") and node.target in _TARGETS
    return is_known and get_op_name(node) in names


def _get_operands(node: Any, *names: str) -> tuple[Any, ...]:
    """Empty for any other call, and for one with a keyword such as `alpha` or `out`."""
    return node.args if is_call(node, *names) and not node.kwargs else ()


def iterate_operand_orders(node: Any, name: str) -> Iterator[tuple[Any, ...]]:
    operands = _get_operands(node, name)
    return permutations(operands if len(operands) == 2 else (), 2)


def _is_float_tensor(node: Any) -> bool:
    return isinstance(x := get_example_value(node), Tensor) and x.is_floating_point()


def _get_vector_axis(vector: Any, rank: int) -> int | None:
    """Its only axis with a size other than 1, once it is broadcast to this rank."""
    shape = get_example_value(vector).shape if _is_float_tensor(vector) else ()
    sizes = enumerate(shape, rank - len(shape))
    axes = [axis for axis, size in sizes if not guard_or_false(size == 1)]
    return axes[0] if len(axes) == 1 and len(shape) <= rank else None


def _skip_reshapes(node: Any) -> Any:
    """`view(dtype)` is no reshape."""
    while is_call(node, "reshape", "view") and node.all_input_nodes == [*node.args[:1]]:
        if get_example_value(node).dtype != get_example_value(node.args[0]).dtype:
            break
        node = node.args[0]
    return node


def _get_power_base(node: Any, exponent: float) -> Any:
    """The x of `x ** exponent`."""
    name = {0.5: "sqrt", -0.5: "rsqrt", 2: "square"}[exponent]
    operands = _get_operands(node, "pow")
    if len(operands) == 2 and type(operands[1]) in (int, float) and operands[1] == exponent:
        return operands[0]
    return next(iter(_get_operands(node, name)), None)


def _iterate_factors(node: Any, depth: int = 2) -> Iterator[tuple[Any, bool]]:
    """Each operand of a nested product, and whether it divides."""
    operands = _get_operands(node, "mul", "div", "truediv")
    if depth == 0 or len(operands) != 2:
        yield node, False
        return
    yield from _iterate_factors(operands[0], depth - 1)
    if get_op_name(node) == "mul":
        yield from _iterate_factors(operands[1], depth - 1)
    else:
        yield operands[1], True


def _match_inverse_deviation(factor: Any, is_divisor: bool) -> tuple[fx.Node, float] | None:
    """Returns the variance and eps of `1 / sqrt(variance + eps)`."""
    radicand = _get_power_base(factor, 0.5 if is_divisor else -0.5)
    for variance, eps in iterate_operand_orders(radicand, "add"):
        if _is_float_tensor(variance) and type(eps) is float and math.isfinite(eps):
            return variance, eps
    return None


def _match_scaling(factors: list[tuple[Any, bool]]) -> tuple[list[Any], fx.Node, float] | None:
    """For a product with an inverse deviation: its other factors, the variance and eps."""
    for index, factor in enumerate(factors):
        others = factors[:index] + factors[index + 1 :]
        if not any(is_divisor for _, is_divisor in others) and (
            deviation := _match_inverse_deviation(*factor)
        ):
            return [other for other, _ in others], *deviation
    return None


def _match_frozen_vectors(scale: Any, shift: Any) -> tuple[dict[str, Any], float] | None:
    scaling, terms = _match_scaling([*_iterate_factors(scale, 1)]), _get_operands(shift, "sub")
    if scaling is None or len(scaling[0]) != 1 or len(terms) != 2:
        return None
    (weight,), variance, eps = scaling
    for mean, factor in iterate_operand_orders(terms[1], "mul"):
        vectors = {"running_mean": mean, "running_var": variance, "weight": weight}
        if factor is scale:
            return vectors | {"bias": terms[0]}, eps
    return None


def _match_frozen_batch_norm(product: Any, shift: Any) -> NormFormula | None:
    for x, scale in iterate_operand_orders(product, "mul"):
        match = _match_frozen_vectors(_skip_reshapes(scale), _skip_reshapes(shift))
        if match is None or not _is_float_tensor(x):
            continue
        rank, (vectors, eps) = get_example_value(x).dim(), match
        # Two vectors along different axes would give a matrix, which has no vector axis.
        results = _skip_reshapes(scale), _skip_reshapes(shift)
        are_vectors = all(_get_vector_axis(each, rank) is not None for each in results)
        if are_vectors and _get_vector_axis(scale, rank) == _get_vector_axis(shift, rank) == 1:
            vectors = {name: _skip_reshapes(vector) for name, vector in vectors.items()}
            return NormFormula(functional.batch_norm, x, 1, vectors, {"eps": eps})
    return None


def _get_reduced_axes(node: Any, name: str, *options: str) -> set[int]:
    """Empty unless it is this reduction with `keepdim=True`, and no option but those named."""
    if not is_call(node, name) or not node.args or {*node.kwargs} - {"dim", "keepdim", *options}:
        return set()
    rank, axes = get_example_value(node.args[0]).dim(), get_sizes(get_arguments(node).dim)
    keeps_rank = get_example_value(node).dim() == rank > 0
    is_valid = keeps_rank and all(type(axis) is int for axis in axes)
    return {axis % rank for axis in axes} if is_valid else set()


def _covers_sample(axes: set[int], node: fx.Node) -> bool:
    return bool(axes) and axes == {*range(1, get_example_value(node).dim())}


def _match_sample_mean(node: Any) -> Any:
    """Returns the x of a mean over all axes but the first, in one step or several."""
    axes: set[int] = set()
    while step_axes := _get_reduced_axes(node, "mean"):
        node, axes = node.args[0], axes | step_axes
        if _covers_sample(axes, node):
            return node
    return None


def _match_centering(node: Any) -> Any:
    """Returns the x of `x - mean(x)`."""
    operands = _get_operands(node, "sub")
    is_centered = len(operands) == 2 and _match_sample_mean(operands[1]) is operands[0]
    return operands[0] if is_centered else None


def _match_sample_variance(node: fx.Node) -> Any:
    """Returns the x of a biased variance over all axes but the first."""
    if _covers_sample(_get_reduced_axes(node, "var", "unbiased", "correction"), node):
        is_biased = get_arguments(node).unbiased is False or node.kwargs.get("correction") == 0
        return node.args[0] if is_biased else None
    return _match_centering(_get_power_base(_match_sample_mean(node), 2))


def _match_global_norm(factors: list[tuple[Any, bool]], bias: Any) -> NormFormula | None:
    scaling = _match_scaling(factors)
    if scaling is None or len(scaling[0]) != 2:
        return None
    others, variance, eps = scaling
    for weight, centered in permutations(others):
        x = _match_centering(centered)
        if not _is_float_tensor(x) or _match_sample_variance(variance) is not x:
            continue
        rank = get_example_value(x).dim()
        axis = _get_vector_axis(weight, rank)
        if rank > 2 and axis and axis == _get_vector_axis(bias, rank):
            vectors, settings = {"weight": weight, "bias": bias}, {"num_groups": 1, "eps": eps}
            return NormFormula(functional.group_norm, x, axis, vectors, settings)
    return None


def _match_channel_swap(node: Any) -> tuple[Any, int] | None:
    """Returns the x and the axis of `x.transpose(1, axis)`."""
    x, *axes = _get_operands(node, "transpose") or (None,)
    if not axes or not all(type(axis) is int for axis in axes) or not get_example_value(x).dim():
        return None
    first, second = sorted(axis % get_example_value(x).dim() for axis in axes)
    return (x, second) if first == 1 else None


def _match_swapped_global_norm(node: Any, axis: int) -> NormFormula | None:
    """The weight and the bias apply between two transpositions, as in Asteroid."""
    for product, bias in iterate_operand_orders(node, "add"):
        for weight, swapped in iterate_operand_orders(product, "mul"):
            normalized, inner_axis = _match_channel_swap(swapped) or (None, None)
            formula = _match_global_norm([(weight, False), *_iterate_factors(normalized)], bias)
            if formula and formula.channel_axis == inner_axis == axis:
                is_weight = formula.vectors["weight"] is weight
                return formula._replace(channel_axis=1) if is_weight else None
    return None


def _iterate_candidates(node: fx.Node) -> Iterator[NormFormula | None]:
    if swap := _match_channel_swap(node):
        yield _match_swapped_global_norm(*swap)
    for product, shift in iterate_operand_orders(node, "add"):
        yield _match_frozen_batch_norm(product, shift)
        yield _match_global_norm([*_iterate_factors(product)], shift)


def match_norm_formula(node: fx.Node) -> NormFormula | None:
    """Returns the formula whose result is this node."""
    for formula in filter(None, _iterate_candidates(node)):
        channel_count = get_example_value(formula.x).shape[formula.channel_axis]
        if all(
            _get_vector_axis(vector, get_example_value(formula.x).dim()) is not None
            and guard_or_false(get_example_value(vector).numel() == channel_count)
            for vector in formula.vectors.values()
        ):
            return formula
    return None
