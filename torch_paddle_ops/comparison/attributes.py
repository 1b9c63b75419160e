"""Records and restores which objects a model's attributes and containers refer to."""

from argparse import Namespace
from collections import deque
from dataclasses import is_dataclass
from operator import is_
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from .nesting import CONTAINERS, UNSET, get_children, get_slots, is_numpy_array, read_slot, walk

_ALWAYS_TRAVERSED = (nn.Module, Tensor, SimpleNamespace, Namespace, *CONTAINERS)


def _get_package_name(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _get_members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _set_members(container: Any, members: list[Any]) -> None:
    current = _get_members(container)
    if len(current) == len(members) and all(map(is_, current, members)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(members) // 2
        for key, value in zip(members[:half], members[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)


def _get_references(value: Any) -> list[tuple[str, Any]]:
    """Both the items and the attributes, since an instance of a subclass may have both."""
    references = get_children(value) if isinstance(value, CONTAINERS) else []
    if is_numpy_array(value) and value.dtype == object:
        references += (("", item) for item in value.flat)
    references += (("", read_slot(value, slot)) for slot in get_slots(value))
    return [*references, ("", getattr(value, "__dict__", None))]


def _substitute(value: Any, replacements: dict[int, Any]) -> Any:
    """The replacement for `value`. A tuple is immutable, so it is rebuilt around its items'."""
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_substitute(item, replacements) for item in value]
        if not all(map(is_, items, value)):
            return getattr(value, "_make", tuple)(items)
    return replacements.get(id(value), value)


class AttributeSnapshot:
    """The references in a model's modules, containers and data objects."""

    def __init__(self, model: nn.Module) -> None:
        # Other libraries' objects, such as a trainer or a logger, may be in use by another thread.
        packages = set(map(_get_package_name, model.modules())) - {"torch", "torch_paddle_ops"}

        def should_traverse(value: Any) -> bool:
            if isinstance(value, _ALWAYS_TRAVERSED) or is_numpy_array(value):
                return True
            is_model_object = is_dataclass(type(value)) or _get_package_name(value) in packages
            return is_model_object and not isinstance(value, type)

        # TorchScript keeps its modules and tensors out of __dict__.
        roots = *model.modules(), *model.parameters(), *model.buffers()
        reachable = walk(roots, should_traverse, get_children=_get_references)
        self.objects = list({id(value): value for _, value in reachable}.values())
        self._modules = [(m, type(m), m.training) for m in self.objects if isinstance(m, nn.Module)]
        containers = (c for c in self.objects if isinstance(c, dict | list | set | deque))
        self._containers = [(container, _get_members(container)) for container in containers]
        owners = filter(should_traverse, self.objects)
        self._slots = [(o, slot, read_slot(o, slot)) for o in owners for slot in get_slots(o)]

    def restore(self, replacements: dict[int, Any] | None = None) -> None:
        """`replacements` maps the id of a recorded object to the object to store instead."""
        for container, members in self._containers:
            if replacements:
                members = [_substitute(member, replacements) for member in members]
            _set_members(container, members)
        for module, module_class, training in self._modules:
            if type(module) is not module_class:
                module.__class__ = module_class
            if module.training != training:
                module.training = training
        for owner, slot, value in self._slots:
            if value is not UNSET:  # the descriptor bypasses a frozen class's __setattr__
                slot.__set__(owner, _substitute(value, replacements) if replacements else value)
            elif read_slot(owner, slot) is not UNSET:
                slot.__delete__(owner)
