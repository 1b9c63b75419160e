"""Generates the code that builds a forward's return value from its graph's outputs."""

from collections import OrderedDict
from typing import Any

import torch
from torch import fx

from ..._compat.tracing import MISSING, Operand, OperandKind
from ..errors import UnsupportedGraphError
from .guards import GuardBuilder, is_constant, is_guarded_by_identity


def _create_object(cls: type, base: Any, elements: Any, attributes: dict[str, Any]) -> Any:
    """Runs none of the class's own code, since the trace has already interpreted that."""
    if base is tuple:
        return tuple.__new__(cls, elements)
    instance = base.__new__(cls)
    for key, value in elements:
        base.__setitem__(instance, key, value)
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)
    return instance


class ResultBuilder:
    """Accepts tensors, constants, guarded objects, and containers and dataclasses of these."""

    def __init__(self, guards: GuardBuilder) -> None:
        self.outputs: list[fx.Node] = []  # the statements read their values from `outputs`
        self.statements: list[str] = []
        self.guard_variables: list[str] = []  # and those of existing objects from these
        self._guards = guards
        self._variables: dict[int, tuple[Operand, str]] = {}  # by Operand.key

    def add_result(self, result: Operand) -> None:
        self.statements.append(f"return {self._get_variable(result)}")
        self._variables.clear()

    def add_guard_variable(self, expression: str) -> str:
        """Returns how the statements read the value of an expression in the guard."""
        self.guard_variables.append(expression)
        return f"objects[{len(self.guard_variables) - 1}]"

    def _get_variable(self, operand: Operand) -> str:
        """An object that the result holds twice is built once."""
        if operand.key not in self._variables:
            self._variables[operand.key] = operand, ""
            expression = self._get_expression(operand)
            self._variables[operand.key] = operand, f"result_{len(self.statements)}"
            self.statements.append(f"result_{len(self.statements)} = {expression}")
        if not self._variables[operand.key][1]:
            raise UnsupportedGraphError("returns a container that holds itself")
        return self._variables[operand.key][1]

    def _join_elements(self, operand: Operand) -> str:
        return "".join(f"{self._get_variable(each)}, " for each in operand.get_elements())

    def _get_expression(self, operand: Operand) -> str:
        cls, bind = operand.type, self._guards.bind
        if operand.kind in (OperandKind.TENSOR, OperandKind.SYMBOL):
            self.outputs.append(operand.node)
            return f"outputs[{len(self.outputs) - 1}]"
        if cls is tuple:
            return f"({self._join_elements(operand)})"
        value = MISSING if operand.is_new else operand.value
        is_function = operand.kind is OperandKind.LOCAL_FUNCTION or operand.is_bound_method
        if (
            value is not MISSING
            and not is_function
            and (is_constant(value) or is_guarded_by_identity(value) or operand.is_existing)
        ):
            return self.add_guard_variable(self._guards.get_name(value))
        if cls in (list, dict, OrderedDict, torch.Size) or hasattr(cls, "n_sequence_fields"):
            return f"{bind(cls)}(({self._join_elements(operand)}))"
        if hasattr(cls, "_fields") or hasattr(cls, "__dataclass_fields__"):
            base = next(
                base for base in cls.__mro__ if base.__module__ in ("builtins", "collections")
            )
            if base in (object, tuple, dict, OrderedDict):
                elements = "" if base is object else self._join_elements(operand)
                assigned = operand.get_new_attributes().items()
                attributes = ", ".join(f"{k!r}: {self._get_variable(v)}" for k, v in assigned)
                arguments = f"{bind(cls)}, {bind(base)}, ({elements}), {{{attributes}}}"
                return f"{bind(_create_object)}({arguments})"
        raise UnsupportedGraphError(f"returns a {cls.__name__}")
