"""Accepts `inspect.signature(function).parameters.keys()`, which diffusers' attention evaluates.

The trace gets the names as a constant. It never holds the Signature, which no guard could cover.
"""

import inspect
from collections import OrderedDict
from types import FunctionType, MethodType
from typing import Any

from ..._compat.tracing import ConstantResult, Frame
from ..errors import UnsupportedGraphError
from .guards import GuardBuilder

_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"


def check_signature(
    guards: GuardBuilder, frame: Frame, function: Any, is_bound: bool
) -> ConstantResult:
    """`frame` is at the call. The result also replaces the load of `parameters` after it."""
    loads = [each.argval for each in frame.next_instructions if each.opname in _ATTRIBUTE_LOADS]
    if loads != ["parameters", "keys"]:
        raise UnsupportedGraphError("uses a signature for more than its parameters' names")
    # An attribute such as `__wrapped__` or `__signature__` would redirect the lookup.
    if type(function) is not FunctionType or vars(function):
        raise UnsupportedGraphError("reads the signature of a wrapper, or of no Python function")
    if is_bound and not function.__code__.co_argcount:
        raise UnsupportedGraphError("reads the signature of a method with no `self` parameter")
    name = guards.bind(function)
    guards.require(f"not {name}.__dict__")
    guards.add_value(f"{name}.__code__", function.__code__)
    signature = inspect.signature(MethodType(function, object()) if is_bound else function)
    return ConstantResult(OrderedDict.fromkeys(signature.parameters), skipped_instruction_count=1)
