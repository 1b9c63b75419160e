"""Traverses nested inputs, outputs and attributes."""

import copy
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn

CONTAINERS = (dict, list, tuple, set, frozenset, deque)
UNSET = object()  # the value of an empty slot
Predicate = Callable[[Any], bool]


def is_data(value: Any) -> bool:
    """Whether `value` is a container or a data object, and not a tensor, a layer or a function."""
    if isinstance(value, CONTAINERS):
        return True
    has_attributes = hasattr(value, "__dict__") or bool(get_slots(value))
    is_code = inspect.isroutine(value) or isinstance(value, nn.Module | type | ModuleType)
    return has_attributes and not (is_code or isinstance(value, Tensor))


def is_numpy_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")  # an optional dependency
    return numpy is not None and isinstance(value, numpy.ndarray)


def get_slots(value: Any) -> list[MemberDescriptorType]:
    """The descriptors that `__slots__` created in the value's class and its bases."""
    namespaces = [vars(base) for base in type(value).__mro__ if "__slots__" in vars(base)]
    members = (member for namespace in namespaces for member in namespace.values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def read_slot(owner: Any, slot: MemberDescriptorType) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return UNSET


def get_children(value: Any) -> list[tuple[str, Any]]:
    """A container's items or another object's attributes, each with its accessor."""
    if isinstance(value, dict):
        return [(f"[{key!r}]", child) for key, child in value.items()]
    if isinstance(value, CONTAINERS):
        return [(f"[{index}]", child) for index, child in enumerate(value)]
    slots = {slot.__name__: read_slot(value, slot) for slot in get_slots(value)}
    attributes = slots | dict(getattr(value, "__dict__", {}))
    return [(f".{name}", child) for name, child in attributes.items() if child is not UNSET]


def walk(
    root: Any,
    should_traverse: Predicate = is_data,
    name: str = "",
    get_children: Callable[[Any], list[tuple[str, Any]]] = get_children,
) -> Iterator[tuple[str, Any]]:
    """Yields `root` and its descendants, each with the expression that accesses it."""
    visited_ids: set[int] = set()
    pending = deque([(name, root)])
    while pending:
        path, value = pending.popleft()
        if should_traverse(value):
            if id(value) in visited_ids:
                continue
            visited_ids.add(id(value))
            pending += ((path + accessor, child) for accessor, child in get_children(value))
        yield path, value


def find_tensors(root: Any, name: str = "") -> dict[str, Tensor]:
    return {path: value for path, value in walk(root, name=name) if isinstance(value, Tensor)}


def copy_with_tensors(root: Any, tensors: dict[int, Tensor]) -> Any:
    """Copies the data objects and arrays in `root`. `tensors` maps an id to its replacement."""
    shared = {
        id(value): value
        for _, value in walk(root)
        if not (is_data(value) or hasattr(type(value), "__array_interface__"))
    }
    return copy.deepcopy(root, shared | tensors)
