"""Checks a trace's attribute loads and calls: a load tells which method a later call runs."""

import dataclasses
import inspect
import os
import weakref
from abc import ABCMeta
from collections.abc import Callable
from enum import EnumMeta
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from ..._compat.module_calls import MODULE_CALL_METHODS
from ..._compat.tracing import (
    MISSING,
    ConstantResult,
    Operand,
    OperandKind,
    ResultCallback,
    UnknownType,
)
from ..errors import UnsupportedGraphError
from .allowlist import (
    BUILTIN_USAGES,
    OVERRIDE_QUERIES,
    TENSOR_ATTRIBUTES,
    CallRule,
    Usage,
    get_call_rule,
)
from .attribute_guards import MODULE_GETATTR, AttributeGuards
from .graph_checks import BATCH_NORM_FILE
from .guards import C_METHOD_TYPES, GuardBuilder, is_constant, is_guarded_by_identity
from .operand_checks import (
    add_special_methods,
    check_assignment,
    check_comparable,
    check_constants,
    check_tensor_operands,
    get_instance,
    get_leaves,
    is_graph_input,
)
from .signature_checks import check_signature
from .subclass_checks import SubclassChecker

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[2]}{os.sep}"
# isinstance with a class of any other metaclass may depend on more than the object's type.
_METACLASSES = type, ABCMeta, EnumMeta, type(Tensor), type(nn.Parameter), type(nn.Buffer)
_ONE_CLASS = [type], [type(Tensor)]  # the types of the arguments in `str(type(x))`

GetArguments = Callable[[], list[Operand]]
CallDecision = ResultCallback | ConstantResult | None


def _reject_hidden_arguments() -> NoReturn:
    raise UnsupportedGraphError("calls a builtin indirectly")


def _reject_tensors(consumer: str, get_operand: Callable[[], Operand]) -> None:
    """Python would read a tensor's data, where Dynamo substitutes a tensor operation."""
    if any(leaf.kind is OperandKind.TENSOR for leaf in get_leaves(get_operand())):
        raise UnsupportedGraphError(f"passes a tensor to {consumer}")


def _check_jit_isinstance(*arguments: Operand) -> ConstantResult:
    """For Tensor it is the builtin, but Dynamo does not follow it."""
    if len(arguments) != 2 or arguments[1].value is not Tensor:
        raise UnsupportedGraphError("calls torch.jit.isinstance with another class than Tensor")
    if arguments[0].kind is not OperandKind.TENSOR:
        check_constants("torch.jit.isinstance", arguments[0])
    return ConstantResult(arguments[0].kind is OperandKind.TENSOR)


class CallChecker:
    def __init__(
        self, guards: GuardBuilder, attributes: AttributeGuards, subclasses: SubclassChecker
    ) -> None:
        self.frame: Any = None  # the Frame of the instruction that is being interpreted
        self.nodes: list[fx.Node] = []  # of the graph so far
        # By Operand.key: the operand, the function that a lookup found for it, and its owner.
        self.methods: dict[int, tuple[Operand, Any, Operand]] = {}
        self._guards, self._attributes, self._subclasses = guards, attributes, subclasses

    @property
    def filename(self) -> str:
        return self.frame.code.co_filename

    def check_attribute(self, owner: Operand, name: str) -> ResultCallback | None:
        attributes = self._attributes
        if owner.kind is OperandKind.SUPER:
            after, owner = owner.get_super_arguments()
            cls = owner.value if issubclass(owner.type, type) else owner.type
            method = attributes.add_class_attribute(cls, name, after.value)
        elif owner.kind is OperandKind.TENSOR:
            method = attributes.add_binding(owner.type, name)
            if name == "__class__":
                self._subclasses.check_class_query(owner)
            if name in TENSOR_ATTRIBUTES:
                return None
            # The trace sees a base tensor, which lacks the methods that a subclass adds.
            if type(method) not in (FunctionType, *C_METHOD_TYPES) or not hasattr(Tensor, name):
                raise UnsupportedGraphError(f"reads the attribute {name} of a tensor")
        elif (value := get_instance(owner)) is not MISSING and is_guarded_by_identity(value):
            method = attributes.add_static_attribute(value, name)
        elif is_constant(value) or owner.type in (tuple, slice, torch.Size, torch.finfo):
            method = attributes.add_binding(owner.type, name)
            method = method if type(method) in C_METHOD_TYPES else MISSING
        elif owner.kind is OperandKind.SYMBOL or owner.type is UnknownType:
            raise UnsupportedGraphError(f"reads the attribute {name} of an unguarded value")
        else:
            method = attributes.add_instance_attribute(owner.type, value, name)

        def record_method(get_result: Callable[[], Operand]) -> None:
            result = get_result()
            self.methods[result.key] = result, method, owner

        return None if method is MISSING else record_method

    def check_call(self, callee: Operand, get_arguments: GetArguments) -> CallDecision:
        if callee.kind in (OperandKind.MODE, OperandKind.LOCAL_FUNCTION):
            return None
        if callee.kind is OperandKind.PARTIAL:
            inner, bound = callee.get_partial_call()
            return self.check_call(inner, lambda: bound + get_arguments())
        if callee.key in self.methods:
            _, method, owner = self.methods[callee.key]
            bound = [] if issubclass(owner.type, type) else [owner]
            return self._check_function(method, callee, lambda: bound + get_arguments())
        function = get_instance(callee)
        if type(function) is MethodType:
            if function.__func__ is torch.no_grad.clone:  # how the decorator creates its context
                return None
            return self._check_function(function.__func__, callee, _reject_hidden_arguments)
        if function is not MISSING and is_guarded_by_identity(function):
            return self._check_function(function, callee, get_arguments)
        if callee.type is weakref.ref and self.filename.startswith(_PACKAGE_DIRECTORY):
            return None  # FusedCall's reference to the module that is being called
        method = self._attributes.add_binding(callee.type, "__call__")
        if type(method) is not FunctionType:
            raise UnsupportedGraphError(f"calls a {callee.type.__name__}")
        return self._check_function(method, callee, lambda: [callee])

    def _check_function(
        self, function: Any, callee: Operand, get_arguments: GetArguments
    ) -> CallDecision:
        """The arguments begin with a method's `self`."""
        rule, name = get_call_rule(function), getattr(function, "__name__", "an object")
        if rule is CallRule.TENSOR_OPERATION:
            return self._check_tensor_operation(function, get_arguments())
        if rule is CallRule.COMPILER_QUERY:
            return self._check_compiler_query(function, get_arguments())
        if function is str and [each.type for each in get_arguments()] in _ONE_CLASS:
            return self._add_constant_call(str(cls := get_arguments()[0].value), str, cls)
        if function is torch.jit.isinstance:
            return _check_jit_isinstance(*get_arguments())
        if function is inspect.signature:
            return self._check_signature(*get_arguments())
        if rule:
            return self._check_listed_call(rule, function, get_arguments())
        if function in (getattr, hasattr, setattr, MODULE_GETATTR) or (
            function in (object.__getattribute__, object.__setattr__)
        ):
            return self._check_attribute_function(function, *get_arguments()[:2])
        if function in MODULE_CALL_METHODS:
            module = get_arguments()[0]
            self._attributes.add_module_call(module.type, get_instance(module))
        elif function is dataclasses.fields:  # which Dynamo calls on the real object
            self._attributes.add_dataclass_fields(get_arguments()[0].type)
        elif issubclass(type(function), type):
            self._attributes.add_constructor(function)
        elif type(function) is FunctionType and callee.kind is not OperandKind.OPAQUE_FUNCTION:
            self._attributes.expect_call(function)
        elif type(function) is FunctionType and not f"{function.__module__}.".startswith("torch."):
            return self._check_tensor_operation(function, get_arguments())  # by allow_in_graph
        else:
            raise UnsupportedGraphError(f"calls {name}")
        return None

    def _check_compiler_query(self, function: Any, arguments: list[Operand]) -> CallDecision:
        if arguments:
            raise UnsupportedGraphError(f"passes an argument to {function.__name__}")
        if self.filename.startswith(_PACKAGE_DIRECTORY):
            return None  # it only chooses between two equivalent paths there
        return self._add_constant_call(False, function)

    def _check_signature(self, *arguments: Operand) -> ConstantResult:
        if len(arguments) != 1:
            raise UnsupportedGraphError(f"passes {len(arguments)} arguments to inspect.signature")
        (operand,) = arguments
        is_bound = operand.is_bound_method and operand.key in self.methods
        if is_bound:
            _, function, _ = self.methods[operand.key]
        else:
            function = operand.value if operand.is_existing else MISSING
        return check_signature(self._guards, self.frame, function, is_bound)

    def _add_constant_call(self, value: Any, function: Any, *arguments: Any) -> ConstantResult:
        """The guard repeats the call, and expects this value."""
        call = f"{self._guards.bind(function)}(*{self._guards.bind(arguments)})"
        self._guards.add_value(call, value)
        return ConstantResult(value)

    def _check_attribute_function(
        self, function: Any, owner: Operand, name: Operand
    ) -> ResultCallback | None:
        check_constants(function.__name__, name)
        if function in (getattr, hasattr):
            callback = self.check_attribute(owner, name.value)
            return callback if function is getattr else None
        if function is MODULE_GETATTR:
            self._attributes.add_module_member(get_instance(owner), name.value)
        elif function is object.__getattribute__:
            self._attributes.add_default_lookup(owner.type, get_instance(owner), name.value)
        else:
            check_assignment(self._attributes, owner, name.value)
        return None

    def _check_tensor_operation(self, function: Any, arguments: list[Operand]) -> ResultCallback:
        check_tensor_operands(*arguments)
        return partial(self._check_recorded, function, len(self.nodes))

    def _check_recorded(
        self, function: Any, first_index: int, get_result: Callable[[], Operand]
    ) -> None:
        """A node that repeats the call has its meaning. Dynamo's substitute for one may not."""
        if id(getattr(function, "__code__", None)) in self._attributes.interpreted_code:
            return  # as any other Python function
        name = function.__name__
        if not any(node.target in (function, name) for node in self.nodes[first_index:]) or any(
            leaf.kind is not OperandKind.TENSOR and leaf.value is not None
            for leaf in get_leaves(get_result())
        ):
            raise UnsupportedGraphError(f"calls {name}, which is no known tensor operation")

    def _check_listed_call(
        self, rule: CallRule, function: Any, arguments: list[Operand]
    ) -> ResultCallback | None:
        name = function.__name__
        if rule in (CallRule.CONSTANT, CallRule.QUERY, CallRule.MODE):
            check_constants(name, *arguments)
            if rule is CallRule.QUERY:
                return partial(self._add_query, function, tuple(a.value for a in arguments))
        elif rule is CallRule.STRIDES and not is_graph_input(arguments[0]):
            raise UnsupportedGraphError(f"calls {name} on a computed tensor")
        elif function in (isinstance, issubclass):
            classes = [*get_leaves(*arguments[1:])]
            if any(each.type not in _METACLASSES for each in classes):
                raise UnsupportedGraphError(f"calls {name} with a class that has its own check")
            self._subclasses.check_class_query(arguments[0], (each.value for each in classes))
        elif function is type:
            self._subclasses.check_class_query(arguments[0])
        elif function in OVERRIDE_QUERIES:
            self._subclasses.check_override_query(get_leaves(*arguments), self.filename)
        elif rule is CallRule.HIGHER_ORDER:
            self._check_higher_order(*arguments)
        elif function not in (callable, super, partial):
            usage = Usage.TRANSFER if rule is CallRule.KEYED else Usage.ITERATION
            add_special_methods(self._attributes, BUILTIN_USAGES.get(function, usage), *arguments)
            if rule is CallRule.KEYED:
                check_comparable(self._attributes, *arguments[1:2])
            # A batch norm's float(num_batches_tracked) only becomes its momentum.
            elif rule is CallRule.NUMERIC and self.filename != BATCH_NORM_FILE:
                if name != "tolist" and any(a.kind is OperandKind.TENSOR for a in arguments):
                    raise UnsupportedGraphError(f"passes a tensor to {name}")
                return partial(_reject_tensors, name)  # which an iterable may have held
        return None

    def _check_higher_order(self, function: Operand, *iterables: Operand) -> None:
        """The inner calls are not observed, so the callee's check must not need their arguments."""
        add_special_methods(self._attributes, Usage.ITERATION, *iterables)
        rule = get_call_rule(function.value)
        if rule in (CallRule.NUMERIC, CallRule.CONSTANT):
            check_constants(function.value.__name__, *iterables)
        elif rule not in (CallRule.ARITHMETIC, CallRule.TENSOR_OPERATION):
            self.check_call(function, _reject_hidden_arguments)

    def _add_query(
        self, function: Any, arguments: tuple[Any, ...], get_result: Callable[[], Operand]
    ) -> None:
        self._add_constant_call(get_result().value, function, *arguments)
