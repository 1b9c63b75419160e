"""Guards an attribute lookup, by guarding each dict that Python's lookup consults."""

import inspect
from collections import OrderedDict, defaultdict, namedtuple
from enum import Enum
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

from torch import nn

from ..._compat.core import BUFFERS, CALL_SLOT, CHILDREN, PARAMETERS, has_hooks
from ..._compat.module_calls import BUFFER_REGISTRATION_HOOKS, HOOK_TABLES
from ..._compat.tracing import MISSING, OPERATOR_TYPES, get_interpreted_function
from ..call_slot import FusedCallBase
from ..errors import UnsupportedGraphError
from .guards import C_METHOD_TYPES, CONTAINER_TYPES, GuardBuilder

_IMMUTABLE_TYPE_FLAG, _HEAP_TYPE_FLAG = 1 << 8, 1 << 9
_MODULE_TABLES = PARAMETERS, BUFFERS, CHILDREN  # in the order of Module.__getattr__
MODULE_GETATTR = nn.Module.__getattr__
_MODULE_SETATTR, _REGISTER_BUFFER = nn.Module.__setattr__, nn.Module.register_buffer
_FIELD_TYPES = MemberDescriptorType, type(vars(namedtuple("Record", "field"))["field"])
# The C types whose instances have no state beyond what GuardBuilder reads.
_KNOWN_C_TYPES = (
    *(object, *CONTAINER_TYPES, OrderedDict, defaultdict),
    *(SimpleNamespace, MethodType, partial, slice),
)
_CONTAINER_FILE = inspect.getfile(nn.Sequential)


def _is_c_type(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG or not cls.__flags__ & _HEAP_TYPE_FLAG)


class AttributeGuards:
    """Each lookup returns the method that it found in a class, or MISSING for any other value."""

    def __init__(self, guards: GuardBuilder) -> None:
        self._guards = guards
        self._bindings: dict[tuple[type, str, type | None], Any] = {}
        self._expected_code: dict[int, CodeType] = {}
        self.interpreted_code: set[int] = set()  # the id of each frame's code so far

    def expect_call(self, function: FunctionType) -> None:
        function = get_interpreted_function(function)
        self._guards.register_function(function)
        self._expected_code[id(function.__code__)] = function.__code__

    def check_expected_calls(self) -> None:
        """Dynamo might have emulated a function, or called it once, instead of interpreting it."""
        for key, code in self._expected_code.items():
            is_generator = code.co_flags & inspect.CO_GENERATOR  # which may never be advanced
            if key not in self.interpreted_code and not is_generator:
                raise UnsupportedGraphError(f"calls {code.co_name}, which Dynamo does not follow")

    def add_constructor(self, cls: type) -> None:
        if issubclass(cls, BaseException) and cls.__module__ == "builtins":
            return
        self._guards.require(f"type({self._guards.bind(cls)}) is {self._guards.bind(type(cls))}")
        has_default_call = self.add_binding(type(cls), "__call__") is vars(type)["__call__"]
        if not has_default_call or hasattr(cls, "__del__"):
            raise UnsupportedGraphError(f"creates a {cls.__name__}")
        self.check_instance_type(cls)
        self.add_binding(cls, "__new__")
        if type(initializer := self.add_binding(cls, "__init__")) is FunctionType:
            self.expect_call(initializer)

    def add_dataclass_fields(self, cls: type) -> None:
        if type(fields := self.add_binding(cls, "__dataclass_fields__")) is not dict:
            raise UnsupportedGraphError(f"passes a {cls.__name__} to dataclasses.fields")
        for field in fields.values():
            self.add_direct_read(field, "_field_type")

    def add_binding(self, cls: type, name: str, after: type | None = None) -> Any:
        """Returns the first entry of this name in the class's MRO, or in its part `after` one."""
        if (key := (cls, name, after)) not in self._bindings:
            guards, bases, binding = self._guards, cls.__mro__, MISSING
            guards.require(f"{guards.bind(cls)}.__mro__ is {guards.bind(bases)}")
            for base in bases[bases.index(after) + 1 :] if after else bases:
                if _is_c_type(base):
                    binding = vars(base).get(name, MISSING)
                else:
                    entries = guards.load(f"{guards.bind(base)}.__dict__")
                    binding = guards.add_entry(entries, vars(base), name)
                if binding is not MISSING:
                    break
            self._bindings[key] = binding
        return self._bindings[key]

    def add_class_attribute(self, cls: type, name: str, after: type | None = None) -> Any:
        binding = self.add_binding(cls, name, after)
        if type(binding) is property and type(binding.fget) is FunctionType:
            self.expect_call(binding.fget)
        elif type(binding) in (FunctionType, *C_METHOD_TYPES) or name == "__new__":
            return getattr(binding, "__func__", binding)
        elif type(binding) in (classmethod, staticmethod):
            return binding.__func__ if type(binding.__func__) is FunctionType else MISSING
        elif hasattr(type(binding), "__get__"):
            raise UnsupportedGraphError(
                f"reads {cls.__name__}.{name}, which is a {type(binding).__name__}"
            )
        return MISSING

    def add_direct_read(self, owner: object, name: str) -> Any:
        """For an attribute whose lookup has no side effects, which the guard can thus repeat."""
        expression = f"getattr({self._guards.get_name(owner)}, {name!r}, MISSING)"
        self._guards.add_value(expression, getattr(owner, name, MISSING))
        return MISSING

    def add_static_attribute(self, owner: Any, name: str) -> Any:
        """Of an object that is guarded by identity."""
        cls = type(owner)
        if issubclass(cls, type) and not issubclass(owner, Enum):
            if name in ("__name__", "__qualname__", "__module__", "__class__"):
                return self.add_direct_read(owner, name)
            if self.add_binding(cls, name) is self.add_binding(cls, "__getattr__") is MISSING or (
                name in vars(object)
            ):
                return self.add_class_attribute(owner, name)
        elif issubclass(cls, ModuleType):
            is_torch = owner.__name__.partition(".")[0] == "torch"
            is_lazy = cls is not ModuleType or "__getattr__" in vars(owner)
            if is_torch or name in vars(owner) or not is_lazy:
                return self.add_direct_read(owner, name)
        elif issubclass(cls, Enum) and name not in ("name", "value"):
            return self.add_class_attribute(cls, name)
        elif name in ("name", "value") or issubclass(
            cls, (type, FunctionType, BuiltinFunctionType, *OPERATOR_TYPES)
        ):
            return self.add_direct_read(owner, name)
        raise UnsupportedGraphError(f"reads the attribute {name} of a {cls.__name__}")

    def check_instance_type(self, cls: type) -> None:
        if next(filter(_is_c_type, cls.__mro__)) not in _KNOWN_C_TYPES:
            raise UnsupportedGraphError(f"uses a {cls.__name__}, whose state cannot be guarded")

    def _load_dict(self, instance: object) -> tuple[str, dict[str, Any]]:
        name, get = self._guards.get_name(instance), object.__getattribute__
        has_default_lookup = type(type(instance).__getattribute__) is not FunctionType
        bound = self._guards.bind(get)
        expression = f"{name}.__dict__" if has_default_lookup else f"{bound}({name}, '__dict__')"
        return self._guards.load(expression), get(instance, "__dict__")

    # In the methods below, `instance` is MISSING for an object that the trace created.

    def add_instance_attribute(self, cls: type, instance: Any, name: str) -> Any:
        if instance is not MISSING:
            self.check_instance_type(cls)
        if type(lookup := self.add_binding(cls, "__getattribute__")) is FunctionType:
            self.expect_call(lookup)
            self._add_fallback(cls, instance, name, is_certain=False)
            return MISSING
        return self.add_default_lookup(cls, instance, name)

    def add_default_lookup(self, cls: type, instance: Any, name: str) -> Any:
        """As object.__getattribute__ does, followed by __getattr__."""
        binding = self.add_binding(cls, name)
        if name == "__class__" and binding is vars(object)[name]:
            return MISSING
        if name == "__dict__" or type(binding) in _FIELD_TYPES:
            if instance is not MISSING and name == "__dict__":
                self._guards.add_value(*self._load_dict(instance))
            elif instance is not MISSING:
                self.add_direct_read(instance, name)
            return MISSING
        has_dict = instance is not MISSING and cls.__dictoffset__ != 0
        if hasattr(type(binding), "__set__"):
            self._add_fallback(cls, instance, name, is_certain=False)  # a property may raise
        elif has_dict and self._guards.add_entry(*self._load_dict(instance), name) is not MISSING:
            return MISSING
        if binding is MISSING:
            self._add_fallback(cls, instance, name, is_certain=instance is not MISSING)
        return self.add_class_attribute(cls, name)

    def _add_fallback(self, cls: type, instance: Any, name: str, is_certain: bool) -> None:
        fallback = self.add_binding(cls, "__getattr__")
        if fallback is MODULE_GETATTR:
            self.add_module_member(instance, name)
        elif type(fallback) is FunctionType:
            if is_certain:
                self.expect_call(fallback)
        elif fallback not in (MISSING, dict.get, dict.__getitem__):  # a dict's contents are guarded
            raise UnsupportedGraphError(f"reads {name} through the __getattr__ of {cls.__name__}")

    def add_module_member(self, module: Any, name: str) -> None:
        if module is not MISSING:
            variable, entries = self._load_dict(module)
            for table in _MODULE_TABLES:
                members = self._guards.load(f"{variable}[{table!r}]")
                if self._guards.add_entry(members, entries[table], name) is not MISSING:
                    break

    def add_buffer_assignment(self, module: nn.Module, name: str) -> bool:
        """Returns whether assigning this buffer to itself has no effect, and guards that."""
        cls, guards = type(module), self._guards
        guards.add_value(f"len({guards.bind(BUFFER_REGISTRATION_HOOKS)})", 0)
        return (
            not BUFFER_REGISTRATION_HOOKS
            and name in vars(module)[BUFFERS]
            and self.add_binding(cls, "__setattr__") is _MODULE_SETATTR
            and self.add_instance_attribute(cls, module, "register_buffer") is _REGISTER_BUFFER
        )

    def add_module_call(self, cls: type, module: Any) -> None:
        """Guards that Module.__call__ only runs `forward`."""
        self.add_instance_attribute(cls, module, "_call_impl")
        if module is not MISSING:
            variable, entries = self._load_dict(module)
            slot_type = type(entries.get(CALL_SLOT))
            if has_hooks(module):
                raise UnsupportedGraphError("calls a module that has a hook")
            if not issubclass(slot_type, NoneType | FusedCallBase):
                raise UnsupportedGraphError("calls a module that is compiled")
            tables = " or ".join(f"{variable}[{table!r}]" for table in HOOK_TABLES)
            slot = f"type({variable}.get({CALL_SLOT!r})) is {self._guards.bind(slot_type)}"
            self._guards.require(f"{slot} and not ({tables})")
        if type(forward := self.add_instance_attribute(cls, module, "forward")) is FunctionType:
            self.expect_call(forward)
        elif forward is not MISSING:
            raise UnsupportedGraphError(f"calls a {cls.__name__}, whose forward is not Python")

    def add_special_method(self, cls: type, instance: Any, names: tuple[str, ...]) -> None:
        """For an operand of an operator or builtin, which calls the first of these that exists."""
        if instance is not MISSING:
            self.check_instance_type(cls)
            self._guards.get_name(instance)
        bindings = (self.add_binding(cls, name) for name in names)
        method = next((binding for binding in bindings if binding is not MISSING), None)
        if type(method) is not FunctionType:
            return
        if method.__code__.co_filename != _CONTAINER_FILE:
            self.expect_call(method)
        elif instance is not MISSING:  # Dynamo may emulate the methods of torch's containers
            self._guards.add_entry(*self._load_dict(instance), CHILDREN)
