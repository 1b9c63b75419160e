"""Generates a trace's guard: a function that reads again each value that the trace read.

| value | the guard checks |
|---|---|
| constant | its type and exact value |
| function, class, Python module, enum member | its identity |
| list, tuple, dict, set | its type, and its contents in order |
| tensor | its metadata |
| any other object | its type, and each attribute that the trace loaded |

Two paths must lead to the same mutable object if and only if they did in the trace. The guard keeps
no mutable object alive, so it also serves other modules of the same structure.
"""

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from numbers import Number
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    EllipsisType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor

from ..._compat.tracing import AUTOCAST_ATTRIBUTES, MISSING, OPERATOR_TYPES, SHAPE_GUARD_SCOPE
from ..errors import UnsupportedGraphError

MAX_CONTAINER_LENGTH = 4096  # every call checks every element

# Equal values of these types are the same object.
SINGLETON_TYPES = NoneType, bool, EllipsisType, torch.dtype, torch.layout, torch.memory_format
_VALUE_TYPES = frozenset((*SINGLETON_TYPES, int, str, bytes, torch.device, torch.Size))
_REPR_TYPES = frozenset((float, complex, range))  # == misses -0.0 and NaN, or a range's bounds
C_METHOD_TYPES = MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType
_IDENTITY_TYPES = (
    *(type, ModuleType, Enum, CodeType, FunctionType, BuiltinFunctionType, *OPERATOR_TYPES),
    *(property, classmethod, staticmethod, GetSetDescriptorType, MemberDescriptorType),
    *C_METHOD_TYPES,
)
# The first base class that fits gives the iterators over a container's contents.
_CONTENTS: dict[type, tuple[Any, ...]] = {
    OrderedDict: (OrderedDict.keys, OrderedDict.values),
    dict: (dict.keys, dict.values),
    **{base: (base.__iter__,) for base in (list, tuple, set, frozenset)},
}
CONTAINER_TYPES = tuple(_CONTENTS)
# Dynamo reads these attributes with no instruction that loads them.
_IMPLICIT_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    torch.autocast: AUTOCAST_ATTRIBUTES,
}


def is_constant(value: Any) -> bool:
    """Whether it is immutable at every depth. No check here runs code of the value's class."""
    cls = type(value)
    if cls is tuple:
        return all(map(is_constant, value))
    is_numpy_scalar = cls.__module__ == "numpy" and issubclass(cls, Number)
    return cls in _VALUE_TYPES or cls in _REPR_TYPES or is_numpy_scalar


def is_guarded_by_identity(value: object) -> bool:
    is_scalar_subclass = issubclass(type(value), int | float | str) and not is_constant(value)
    return is_scalar_subclass or issubclass(type(value), _IDENTITY_TYPES)


def _is_same_constant(actual: Any, expected: Any) -> bool:
    cls = type(expected)
    if type(actual) is not cls:
        return False
    if cls is tuple:
        return len(actual) == len(expected) and (
            all(map(operator.is_, actual, expected))
            or all(map(_is_same_constant, actual, expected))
        )
    return actual == expected if cls in _VALUE_TYPES else repr(actual) == repr(expected)


class GuardBuilder:
    """Collects Python statements, which may raise only KeyError, for an entry that was deleted."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._parameters = ", ".join(arguments)
        # In order. A check's key is its condition, so that none is repeated.
        self._statements: dict[str, str] = {}
        self._scope: dict[str, Any] = {"is_same": _is_same_constant, "MISSING": MISSING}
        self._variables: dict[str, str] = {}  # by expression
        self._guarded_expressions: set[str] = set()
        self._objects: dict[int, tuple[str, Any]] = {}  # the mutable ones, with their variables
        self._functions: dict[int, dict[FunctionType, None]] = defaultdict(dict)  # by code id
        for name, value in arguments.items():
            self.add_value(name, value)

    def bind(self, value: object) -> str:
        """Returns a name for the value, which the generated code then keeps alive."""
        self._scope[name := f"constant_{id(value):x}"] = value
        return name

    def load(self, expression: str) -> str:
        """Returns a variable that holds the expression's value."""
        if expression not in self._variables:
            self._variables[expression] = name = f"value_{len(self._variables)}"
            self._statements[f"load {name}"] = f"{name} = {expression}"
        return self._variables[expression]

    def require(self, condition: str) -> None:
        self._statements[condition] = f"if not ({condition}): return False"

    def require_early(self, name: str, condition: str) -> None:
        """Checks an object directly after its type, so that the wrong entry fails quickly."""
        self._statements[f"early check {name}"] = f"if not ({condition}): return False"

    def get_name(self, value: object) -> str:
        """Of an object that the trace can only have reached through guarded reads."""
        if is_constant(value) or is_guarded_by_identity(value):
            return self.bind(value)
        if id(value) not in self._objects:
            raise UnsupportedGraphError(f"uses a {type(value).__name__} that cannot be guarded")
        return self._objects[id(value)][0]

    def add_entry(self, mapping: str, entries: Any, key: str) -> Any:
        """Guards entries[key], or its absence. Returns that value, or MISSING."""
        if (value := entries.get(key, MISSING)) is MISSING:
            self.require(f"{key!r} not in {mapping}")
        else:
            self.add_value(f"{mapping}[{key!r}]", value)
        return value

    def add_value(self, expression: str, value: Any) -> None:
        if expression in self._guarded_expressions:
            return
        self._guarded_expressions.add(expression)
        if type(value) in SINGLETON_TYPES or is_guarded_by_identity(value):
            self.require(f"{expression} is {self.bind(value)}")
            self.register_function(value)
        elif is_constant(value):
            expected = self.bind(value)
            self.require(f"(actual := {expression}) is {expected} or is_same(actual, {expected})")
        elif type(value) is tuple:
            self._add_elements(self.load(expression), value)
        elif id(value) in self._objects:
            self.require(f"{expression} is {self.get_name(value)}")
        else:
            self._add_object(self.load(expression), value)

    def _add_elements(self, name: str, elements: tuple[Any, ...]) -> None:
        self.require(f"type({name}) is tuple and len({name}) == {len(elements)}")
        for index, element in enumerate(elements):
            self.add_value(f"{name}[{index}]", element)

    def _add_object(self, name: str, value: Any) -> None:
        cls = type(value)
        self._objects[id(value)] = name, value
        self.require(f"type({name}) is {self.bind(cls)}")
        self._statements[f"early check {name}"] = ""  # reserves the position for require_early
        if base := next((base for base in _CONTENTS if issubclass(cls, base)), None):
            if (length := base.__len__(value)) > MAX_CONTAINER_LENGTH:  # type: ignore[attr-defined]
                raise UnsupportedGraphError(
                    f"reads a {cls.__name__} of {length} elements; at most "
                    f"{MAX_CONTAINER_LENGTH} are guarded"
                )
            for iterate in _CONTENTS[base]:
                self.add_value(f"(*{self.bind(iterate)}({name}),)", (*iterate(value),))
        for base, attributes in _IMPLICIT_ATTRIBUTES.items():
            for attribute in attributes if issubclass(cls, base) else ():
                self.add_value(f"{name}.{attribute}", getattr(value, attribute))

    def register_function(self, value: Any) -> None:
        """Lets `add_functions_with_code` find a function whose binding is guarded."""
        if issubclass(type(value), classmethod | staticmethod):
            value = value.__func__
        elif issubclass(type(value), property):
            self.register_function(value.fset)
            value = value.fget
        if type(value) is FunctionType:
            self._functions[id(value.__code__)][value] = None

    def add_functions_with_code(self, code: CodeType) -> bool:
        """Guards what a frame of this code starts with. Returns False if no function has it."""
        functions = [*self._functions.get(id(code), ())]
        for function in functions:
            name = self.bind(function)
            for attribute in "__code__", "__defaults__", "__kwdefaults__":
                self.add_value(f"{name}.{attribute}", getattr(function, attribute))
            for cell in function.__closure__ or ():
                try:
                    contents = cell.cell_contents
                except ValueError:
                    raise UnsupportedGraphError(
                        f"calls {code.co_name}, which has an unassigned free variable"
                    ) from None
                self.add_value(f"{self.bind(cell)}.cell_contents", contents)
        return bool(functions)

    def compile_function(self, parameters: str, statements: Iterable[str]) -> Callable[..., Any]:
        source = "\n    ".join((f"def function({parameters}):", *statements))
        scope = SHAPE_GUARD_SCOPE | self._scope
        exec(compile(source, "<torch_paddle_ops guard>", "exec"), scope)
        return scope.pop("function")

    def build_guard(self, result: str) -> Callable[..., Any]:
        """It returns the expression `result`, or False."""
        objects = self._objects.values()
        # The tensor guard checks this for the tensors that the trace has read.
        names = [name for name, value in objects if not issubclass(type(value), Tensor)]
        self.require(f"len({{*map(id, ({', '.join(names)},))}}) == {len(names)}")
        # A wider handler could discard the exception of a signal handler.
        body = (f"    {line}" for line in (*self._statements.values(), f"return {result}") if line)
        statements = "try:", *body, "except KeyError: return False"
        return self.compile_function(self._parameters, statements)

    def build_loader(self, result: str) -> Callable[..., Any]:
        """The guard without its checks."""
        loads = (f"{name} = {expression}" for expression, name in self._variables.items())
        return self.compile_function(self._parameters, (*loads, f"return {result}"))

    def release(self) -> None:
        self._objects.clear()
