"""Checks on the operands of an instruction or a builtin, which run special methods implicitly."""

from collections.abc import Iterator
from enum import Enum
from types import FunctionType, MethodType
from typing import Any

from ..._compat.tracing import MISSING, Operand, OperandKind, UnknownType
from ..errors import UnsupportedGraphError
from .allowlist import SPECIAL_METHODS, Usage
from .attribute_guards import AttributeGuards
from .guards import CONTAINER_TYPES, SINGLETON_TYPES, is_constant, is_guarded_by_identity

_OPERATOR_MODULES = "builtins", "collections", "numpy", "torch"  # whose types define theirs in C


def get_leaves(*operands: Operand) -> Iterator[Operand]:
    """Flattens builtin containers."""
    for operand in operands:
        is_container = operand.type in CONTAINER_TYPES or issubclass(operand.type, tuple)
        if is_container and not is_constant(operand.value):
            yield from get_leaves(*operand.get_elements())
        else:
            yield operand


def is_graph_input(tensor: Operand) -> bool:
    return tensor.node.op == "placeholder"


def get_instance(operand: Operand) -> Any:
    """MISSING for an object that the trace created."""
    is_local = issubclass(operand.type, CONTAINER_TYPES) and not operand.is_existing
    return MISSING if is_local or operand.is_new else operand.value


def add_special_methods(attributes: AttributeGuards, usage: Usage, *operands: Operand) -> None:
    for operand in (each for each in operands if each.kind is OperandKind.OTHER):
        cls, value = operand.type, get_instance(operand)
        if usage is Usage.ITERATION and issubclass(cls, set | frozenset):
            raise UnsupportedGraphError("iterates over a set")  # in another order than Dynamo's
        if usage is Usage.OPERATOR and not (cls.__module__ in _OPERATOR_MODULES or operand.is_new):
            raise UnsupportedGraphError(f"applies an operator to a {cls.__name__}")
        if cls not in (tuple, slice) and not is_constant(value):
            instance = MISSING if is_guarded_by_identity(value) else value
            attributes.add_special_method(cls, instance, SPECIAL_METHODS.get(usage, ()))


def check_identity(first: Operand, second: Operand) -> None:
    if OperandKind.TENSOR is first.kind is second.kind:
        # Whether an operation returns its operand can depend on strides that the trace lacks.
        is_known = first.key == second.key or (is_graph_input(first) and is_graph_input(second))
    elif first.type is not second.type or first.type in SINGLETON_TYPES:
        is_known = True
    else:  # the guards ignore the identity of constants, tuples and methods
        has_constant = is_constant(first.value) or is_constant(second.value)
        is_known = not has_constant and first.type not in (tuple, int, MethodType, UnknownType)
    if not is_known:
        raise UnsupportedGraphError(f"compares two {first.type.__name__} values with `is`")


def check_comparable(attributes: AttributeGuards, *operands: Operand) -> None:
    """For `==`, `in` and dict keys, where a container compares its elements by identity first."""
    for leaf in get_leaves(*operands):
        if leaf.kind is OperandKind.TENSOR and not is_graph_input(leaf):
            raise UnsupportedGraphError("looks up a computed tensor")
        if leaf.kind is OperandKind.OTHER and not issubclass(leaf.type, Enum):
            for name in "__eq__", "__hash__":
                if type(attributes.add_binding(leaf.type, name)) is FunctionType:
                    raise UnsupportedGraphError(f"calls {leaf.type.__name__}.{name} implicitly")


def check_constants(consumer: str, *operands: Operand) -> None:
    for leaf in get_leaves(*operands):
        if leaf.kind is not OperandKind.OTHER or not is_constant(leaf.value):
            description = "varying size" if leaf.kind is OperandKind.SYMBOL else leaf.type.__name__
            raise UnsupportedGraphError(f"passes a {description} to {consumer}")


def check_tensor_operands(*operands: Operand) -> None:
    """Dynamo may copy any other object's contents into the graph, where no guard covers them."""
    for leaf in get_leaves(*operands):
        if leaf.kind is OperandKind.OTHER and leaf.type is not slice:
            value = leaf.value
            if value is MISSING or not (is_constant(value) or is_guarded_by_identity(value)):
                raise UnsupportedGraphError(f"passes a {leaf.type.__name__} to a tensor operation")


def check_assignment(attributes: AttributeGuards, owner: Operand, name: str) -> None:
    if not owner.is_new or owner.kind is not OperandKind.OTHER:
        raise UnsupportedGraphError(f"assigns the attribute {name}")
    for attribute in "__setattr__", name:
        attributes.add_binding(owner.type, attribute)
