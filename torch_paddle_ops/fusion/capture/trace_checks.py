"""Checks each step of a trace against the allowlist, and guards what that step reads."""

import dis
import inspect
import threading
from collections.abc import Callable
from types import CodeType

from torch import Tensor, fx, nn
from torch.nn.utils import parametrizations

from ..._compat.tracing import MISSING, CallerFrame, Frame, Operand, OperandKind
from ..errors import UnsupportedGraphError
from .allowlist import INSTRUCTIONS, Usage
from .attribute_guards import AttributeGuards
from .call_checks import CallChecker
from .graph_checks import get_unsupported_reason
from .guards import GuardBuilder
from .import_checks import check_import
from .operand_checks import (
    add_special_methods,
    check_assignment,
    check_comparable,
    check_constants,
    check_identity,
    get_instance,
)
from .results import ResultBuilder
from .subclass_checks import SubclassChecker
from .sync_norm_checks import SyncNormChecker

_PARAMETRIZATIONS_FILE = inspect.getfile(parametrizations)
_SUBSCRIPT_OPERATOR = 26  # the argument of BINARY_OP for `[]`, from Python 3.14
_HAS_FORMAT_SPEC = 4  # a bit in the argument of FORMAT_VALUE


class TraceChecker:
    """The Tracer's observer. It raises UnsupportedGraphError at the first unlisted step."""

    def __init__(
        self, guards: GuardBuilder, entry_code: CodeType, cancelled: threading.Event
    ) -> None:
        self.result = ResultBuilder(guards)
        self.subclasses = SubclassChecker(guards)
        self._guards, self._attributes = guards, AttributeGuards(guards)
        self._calls = CallChecker(guards, self._attributes, self.subclasses)
        self._local_code = {id(entry_code)}  # needs no guard: it is a constant of guarded code
        self._cancelled = cancelled
        self._sync_norms = SyncNormChecker(guards, self._calls)
        self.check_attribute = self._calls.check_attribute
        self.check_call = self._sync_norms.check_call
        self.get_traced_value = self.subclasses.get_traced_value
        self.add_substituted_input = self.subclasses.add_substituted_input

    def check_node(self, node: fx.Node, frames: list[CallerFrame]) -> None:
        self._calls.nodes.append(node)
        if reason := get_unsupported_reason(node, frames):
            raise UnsupportedGraphError(reason)
        if not self._sync_norms.bind_group(node):  # which treats subclasses as F.batch_norm does
            self.subclasses.check_node(node)

    def check_result(self, result: Operand, has_mutations: bool) -> None:
        if has_mutations:
            raise UnsupportedGraphError("changes Python objects as it runs")
        self._attributes.check_expected_calls()
        self.result.add_result(result)
        self.subclasses.add_conversions(self.result)

    def check_keys(self, keys: list[Operand]) -> None:
        check_comparable(self._attributes, *keys)

    def check_instruction(
        self, frame: Frame, instruction: dis.Instruction, peek: Callable[[int], list[Operand]]
    ) -> int | None:
        if self._cancelled.is_set():
            raise UnsupportedGraphError("was interrupted")
        self._sync_norms.frame = frame
        if frame.is_starting:
            self._enter_frame(frame.code)
        self._calls.frame, name = frame, instruction.opname
        if name not in INSTRUCTIONS:
            raise UnsupportedGraphError(f"uses the instruction {name}")
        usage, operand_count = INSTRUCTIONS[name]
        if name == "BINARY_OP" and instruction.arg == _SUBSCRIPT_OPERATOR:
            usage = Usage.SUBSCRIPT
        elif name == "FORMAT_VALUE" and (instruction.arg or 0) & _HAS_FORMAT_SPEC:
            operand_count = 2
        if usage is Usage.GLOBAL:
            self._add_global(frame, instruction.argval)
        elif usage is Usage.ASSIGNMENT:
            if self._is_redundant_assignment(frame, instruction.argval, peek):
                return operand_count
            check_assignment(self._attributes, peek(1)[0], instruction.argval)
        elif usage is Usage.IMPORT:
            level, from_names = peek(operand_count)
            check_import(self._guards, frame, instruction.argval, level.value, from_names.value)
        elif usage is Usage.IDENTITY:
            check_identity(*peek(2))
        elif usage is Usage.CONTEXT:
            if (manager := peek(1)[0]).kind is not OperandKind.MODE:
                raise UnsupportedGraphError(f"enters a {manager.type.__name__} context")
        elif usage is not Usage.TRANSFER:
            self._check_operands(usage, peek(operand_count))
        return None

    def _is_redundant_assignment(
        self, frame: Frame, name: str, peek: Callable[[int], list[Operand]]
    ) -> bool:
        """spectral_norm updates a buffer by `self._u = normalize(..., out=self._u)`."""
        if frame.code.co_filename != _PARAMETRIZATIONS_FILE:
            return False
        value, owner = peek(2)
        module = get_instance(owner)
        return (
            value.kind is OperandKind.TENSOR
            and not self.subclasses.get_operand_source(value)  # which would be a new object
            and isinstance(module, nn.Module)
            and self._attributes.add_buffer_assignment(module, name)
            and value.get_out_argument() is getattr(module, name)
        )

    def _enter_frame(self, code: CodeType) -> None:
        if not self._guards.add_functions_with_code(code) and id(code) not in self._local_code:
            raise UnsupportedGraphError("runs a function that cannot be guarded")
        self._attributes.interpreted_code.add(id(code))
        self._local_code.update(id(each) for each in code.co_consts if type(each) is CodeType)

    def _add_global(self, frame: Frame, name: str) -> None:
        for scope in frame.globals, frame.builtins:
            if self._guards.add_entry(self._guards.bind(scope), scope, name) is not MISSING:
                break

    def _check_operands(self, usage: Usage, operands: list[Operand]) -> None:
        attributes, first, last = self._attributes, operands[0], operands[-1]
        add_special_methods(attributes, usage, *operands)
        if usage is Usage.FORMATTING or (usage is Usage.OPERATOR and first.type is str):
            check_constants("a string operation", *operands)
        elif usage is Usage.COMPARISON and OperandKind.TENSOR not in (first.kind, last.kind):
            check_comparable(attributes, first, last)
        elif usage is Usage.MEMBERSHIP:
            is_sequence = issubclass(last.type, list | tuple | Tensor)
            check_comparable(attributes, *(operands if is_sequence else [first]))
        elif usage in (Usage.SUBSCRIPT, Usage.ITEM_ASSIGNMENT) and issubclass(first.type, dict):
            check_comparable(attributes, last)

    def release(self) -> None:
        self._calls.methods.clear()
        self._calls.frame = self._sync_norms.frame = None
        self.subclasses.release()
