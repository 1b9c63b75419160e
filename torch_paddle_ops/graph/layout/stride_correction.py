"""Gives each norm's fake result the strides of PyTorch's real kernel, and updates its users."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx

from ..._compat import dynamo
from ..._compat.core import get_storage_id, guard_or_false
from ...ops.fast_path import has_kernels
from ..nodes import get_aliased_operand, get_example_value, get_tensors
from ..op_table import Trait, get_arguments, has_trait
from ..types import PassContext
from .norm_probe import NORM_PROBE, NormProbe, probe_norm


def _get_stride_hints(strides: tuple[Any, ...]) -> list[int]:
    return list(map(dynamo.get_hint, strides))


def _create_fake_with_strides(like: Tensor, strides: tuple[Any, ...]) -> Tensor:
    with dynamo.enter_fake_mode(like), torch.enable_grad():
        # The clone is no leaf, so that the graph's in-place operations accept it.
        elements = like.new_empty(like.numel(), requires_grad=like.requires_grad).clone()
        return elements.as_strided(like.shape, strides)


class _StrideCorrection:
    def __init__(self, context: PassContext) -> None:
        self.values: dict[fx.Node, Any] = {}  # the fake values that differ from the trace's
        self.probes: dict[fx.Node, NormProbe] = {}
        self.modes = context.modes
        self.autocast_arguments: list[tuple[Any, ...]] = []  # of each open block

    def get_value(self, node: fx.Node) -> Any:
        return self.values.get(node, get_example_value(node))

    def visit_node(self, node: fx.Node) -> None:
        if node.target is dynamo.enter_autocast:
            self.autocast_arguments.append(node.args)
        elif node.target is dynamo.exit_autocast:
            del self.autocast_arguments[-1:]
        elif has_trait(node, Trait.NORM):
            self.correct_norm(node)
        elif get_tensors(node) and not self.values.keys().isdisjoint(node.all_input_nodes):
            self.recompute_node(node)

    def correct_norm(self, node: fx.Node) -> None:
        x, out = self.get_value(get_arguments(node).input), get_example_value(node)
        if not has_kernels(x) or None in _get_stride_hints((*x.shape, *x.stride())):
            return
        if (probe := probe_norm(node, x)) is None:
            return
        self.probes[node] = probe
        differs = _get_stride_hints(probe.output_strides) != _get_stride_hints(out.stride())
        if differs and guard_or_false(out.numel() > 0):
            self.values[node] = _create_fake_with_strides(out, probe.output_strides)

    def recompute_node(self, node: fx.Node) -> None:
        changed = [x for each in node.all_input_nodes for x in get_tensors(self.values.get(each))]
        if (operand := get_aliased_operand(node)) and operand not in self.values:
            return  # it views or mutates an unchanged value
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.get_value)
        with ExitStack() as stack:
            stack.enter_context(dynamo.enter_fake_mode(changed[0]))
            stack.enter_context(torch.set_grad_enabled(self.modes[node].grad_enabled))
            for arguments in self.autocast_arguments:
                stack.enter_context(torch.autocast(*arguments))
            value = dynamo.run_fake_node(node, args, kwargs)
        storages = set(map(get_storage_id, changed))
        if any(
            get_storage_id(new) in storages
            or _get_stride_hints(new.stride()) != _get_stride_hints(old.stride())
            for new, old in zip(get_tensors(value), get_tensors(node), strict=True)
        ):
            self.values[node] = value


def correct_norm_strides(context: PassContext) -> None:
    """Changes nothing if a user fails on the corrected strides, as a `view` may.

    No norm then has a probe, so all are left to PyTorch, which raises its own error.
    """
    correction = _StrideCorrection(context)
    try:
        for node in context.graph.nodes:
            correction.visit_node(node)
    except dynamo.FakeNodeError:
        return
    for node, value in correction.values.items():
        node.meta["example_value"] = value
    for node, probe in correction.probes.items():
        node.meta[NORM_PROBE] = probe
