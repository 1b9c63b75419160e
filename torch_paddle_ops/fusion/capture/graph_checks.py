"""Checks on a graph's nodes and inputs, for what would not behave as the traced code does."""

import inspect
from collections.abc import Iterable
from enum import Enum
from types import NoneType

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ..._compat import core, dynamo
from ..._compat.tracing import CallerFrame
from ...graph import passes
from ...graph.nodes import get_example_value, get_leaves, get_op_name, get_tensors
from ..errors import UnsupportedGraphError
from .allowlist import SIZE_OPERATORS
from .guards import is_constant
from .handler_checks import has_active_handler

BATCH_NORM_FILE = inspect.getfile(nn.BatchNorm2d)
_SYMBOL_TYPES = torch.SymInt, torch.SymFloat, torch.SymBool
_BUILTIN_PACKAGES = "torch", "_operator", "builtins", "math"
_BUILTIN_NAMESPACES = "aten", "paddle_ops"


def is_builtin_operation(node: fx.Node) -> bool:
    """False for another library's operator, and for a function under allow_in_graph."""
    if core.is_operator(node.target):
        return core.get_operator_namespace(node.target) in _BUILTIN_NAMESPACES
    package = getattr(node.target, "__module__", None) or "torch"
    return node.op == "call_method" or package.partition(".")[0] in _BUILTIN_PACKAGES


def get_unsupported_reason(node: fx.Node, frames: list[CallerFrame]) -> str | None:
    """`frames` is the call stack that created the node."""
    name, values = get_op_name(node), get_leaves(get_example_value(node))
    if node.target in dynamo.MODE_SWITCHES:
        return None
    if node.op not in ("call_function", "call_method") or name.startswith(("_assert", "_check")):
        return f"calls {name}"
    arguments = get_leaves((node.args, node.kwargs))
    if not all(isinstance(each, fx.Node | Enum) or is_constant(each) for each in arguments):
        return f"passes {name} an argument that is neither a tensor nor a constant"
    # With momentum=None, a batch norm reads its count, and only passes that on as the momentum.
    if frames[-1].code.co_filename == BATCH_NORM_FILE:
        return None
    if any(has_free_unbacked_symbols(v) for v in values if isinstance(v, (Tensor, *_SYMBOL_TYPES))):
        return f"calls {name}, whose result or its shape depends on tensor data"
    if not get_tensors(node) and not all(type(value) is NoneType for value in values):
        return None if node.target in SIZE_OPERATORS else f"passes a varying size to {name}"
    if any(map(has_active_handler, frames)):
        return f"calls {name}, whose errors a try statement may catch"
    return passes.get_unsupported_reason(node)


def check_graph(
    graph: fx.Graph, inputs: Iterable[Tensor], is_inference: bool, has_default_device: bool
) -> None:
    """Checks a whole graph, in the grad mode of its call."""
    enables_grad = any(n.target is dynamo.set_grad_enabled and n.args[0] for n in graph.nodes)
    for tensor in inputs:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise UnsupportedGraphError("uses a sparse or nested tensor")
        is_inference |= tensor.is_inference()
    if is_inference and (enables_grad or torch.is_grad_enabled()):
        raise UnsupportedGraphError("has inference tensors, which cannot be saved for backward")
    factories = (node for node in graph.nodes if node.target in dynamo.factories)
    if has_default_device and any(node.kwargs.get("device") is None for node in factories):
        raise UnsupportedGraphError("makes a tensor on the default device")
