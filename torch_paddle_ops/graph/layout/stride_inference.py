"""The memory format that a value has in the eager model, where that is certain.

A fake tensor can mispredict PyTorch's choice, mostly after a channels-last operand. Its strides are
known only if they follow from the graph's inputs by the rules here.
"""

from itertools import pairwise

import torch
from torch import Tensor, fx

from ..._compat.core import get_storage_id, guard_or_false, prefers_channels_last
from ..nodes import get_example_value, get_op_name, get_tensors
from ..op_table import Trait, accepts_any_format, get_arguments, has_trait
from . import memory_formats as formats
from .memory_formats import get_exact_format, has_size_one_dim
from .norm_probe import get_norm_probe

_KNOWN = "has_known_strides"  # key in a node's `meta`


def _is_exactly_contiguous(x: Tensor) -> bool:
    is_exact = x.dim() not in (4, 5) or get_exact_format(x) is torch.contiguous_format
    return is_exact and x.is_contiguous()


def _is_row_major(x: Tensor) -> bool:
    """As a slice of a contiguous tensor is."""
    return all(guard_or_false(outer > inner) for outer, inner in pairwise((*x.stride(), 0)))


def _follows_operand_formats(node: fx.Node, operands: list[fx.Node]) -> bool:
    out_format = get_exact_format(out := get_example_value(node))
    if formats.is_spatial_convolution(node):
        pair = get_arguments(node).input, get_arguments(node).weight
        if any(
            each.meta[_KNOWN] and prefers_channels_last(get_example_value(each)) for each in pair
        ):
            return out_format not in (None, torch.contiguous_format)
        return out_format is torch.contiguous_format and all(each.meta[_KNOWN] for each in pair)
    if not (accepts_any_format(node) or has_trait(node, Trait.KEEPS_FORMAT)):
        return False
    tensors = {each: x for each in operands if (x := get_example_value(each)).dim() > 1}
    if has_trait(node, Trait.POINTWISE):  # a per-channel gate does not affect the dimension order
        tensors = {
            each: x for each, x in tensors.items() if not formats.is_dense_in_both_formats(x)
        }
    if not tensors or not all(each.meta[_KNOWN] for each in tensors):
        return False
    first, *others = tensors.values()
    first_decides = has_trait(node, Trait.FIRST_OPERAND_FORMAT) and first.shape == out.shape
    return all(get_exact_format(x) is out_format for x in [first, *others * (not first_decides)])


def _infer_has_known_strides(node: fx.Node) -> bool:
    outputs = get_tensors(node)
    if node.op == "placeholder" or not outputs:
        return True
    out = outputs[0]
    if probe := get_norm_probe(node):
        is_forced = probe.is_always_contiguous and _is_exactly_contiguous(out)
        return is_forced or get_arguments(node).input.meta[_KNOWN]
    operands = [each for each in node.all_input_nodes if get_tensors(each)]
    tensors = [x for each in operands for x in get_tensors(each)]
    if all(each.meta[_KNOWN] for each in operands):
        are_views = set(map(get_storage_id, outputs)) <= set(map(get_storage_id, tensors))
        if are_views or all(map(_is_exactly_contiguous, (*outputs, *tensors))):
            return True
        keeps_order = has_trait(node, Trait.POINTWISE) or get_op_name(node) == "cat"
        if (
            keeps_order
            and accepts_any_format(node)
            and _is_exactly_contiguous(out)
            and all(map(_is_row_major, tensors))
        ):
            return True
        if has_trait(node, Trait.EXACT_FAKE_STRIDES) and not any(map(has_size_one_dim, tensors)):
            return True
    values = map(get_example_value, (node, *operands))
    if not operands or not all(isinstance(value, Tensor) for value in values):
        return False
    if has_trait(node, Trait.CONTIGUOUS_OUTPUT) or formats.ignores_format(node, operands[0]):
        return _is_exactly_contiguous(out)
    if out.dim() == 3:  # a 1-D convolution makes its input contiguous
        weight = get_arguments(node).weight if formats.is_spatial_convolution(node) else None
        is_contiguous = weight and weight.meta[_KNOWN] and get_example_value(weight).is_contiguous()
        return bool(is_contiguous) and get_exact_format(out) is torch.contiguous_format
    if has_size_one_dim(out) or get_exact_format(out) is None:
        return False
    return _follows_operand_formats(node, operands)


def has_known_strides(value: fx.Node) -> bool:
    """Whether the value is certain to have the strides of its fake tensor."""
    stack = [value]
    while stack:
        node = stack[-1]
        if pending := [each for each in node.all_input_nodes if _KNOWN not in each.meta]:
            stack += pending
        elif _KNOWN not in stack.pop().meta:
            node.meta[_KNOWN] = _infer_has_known_strides(node)
    return value.meta[_KNOWN]


def get_eager_format(value: fx.Node) -> torch.memory_format | None:
    return get_exact_format(get_example_value(value)) if has_known_strides(value) else None
