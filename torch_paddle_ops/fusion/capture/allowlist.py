"""The instructions, callables and tensor attributes that a captured forward may use.

An entry belongs here only if Dynamo gives it Python's meaning, and the guards cover what it reads.
"""

import contextlib
import functools
import itertools
import math
import operator
import typing
from collections import OrderedDict
from enum import Enum, auto
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat import dynamo, tracing
from ..._compat.core import is_jit_tracing
from .guards import C_METHOD_TYPES


def _get_attributes(owner: object, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split()]


class Usage(Enum):
    """What an instruction does with its operands."""

    TRANSFER = auto()  # moves them, or has no operand that the other checks do not cover
    OPERATOR = auto()
    TRUTH = auto()
    LENGTH = auto()
    ITERATION = auto()
    REVERSAL = auto()
    SUBSCRIPT = auto()
    ITEM_ASSIGNMENT = auto()
    COMPARISON = auto()
    MEMBERSHIP = auto()
    IDENTITY = auto()
    FORMATTING = auto()
    CONTEXT = auto()
    ASSIGNMENT = auto()
    GLOBAL = auto()
    IMPORT = auto()


# The special methods that Python tries on an operand, in order.
SPECIAL_METHODS = {
    Usage.OPERATOR: ("__iadd__",),  # for a ModuleList's slice. Any other is not accepted.
    Usage.TRUTH: ("__bool__", "__len__"),
    Usage.LENGTH: ("__len__",),
    Usage.ITERATION: ("__iter__", "__getitem__"),
    Usage.REVERSAL: ("__reversed__", "__getitem__"),
    Usage.SUBSCRIPT: ("__getitem__",),
    Usage.ITEM_ASSIGNMENT: ("__setitem__",),
    Usage.MEMBERSHIP: ("__contains__", "__iter__", "__getitem__"),
}
# Any other builtin is assumed to iterate over its arguments.
BUILTIN_USAGES: dict[Any, Usage] = {
    bool: Usage.TRUTH,
    len: Usage.LENGTH,
    reversed: Usage.REVERSAL,
    **dict.fromkeys((int, float, abs, operator.add, operator.mul), Usage.OPERATOR),
    **dict.fromkeys((list.append, list.insert, object.__init__), Usage.TRANSFER),
}


def _list_instructions(usage: Usage, operand_count: int, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), (usage, operand_count))


_OPERATORS = (
    "ADD SUBTRACT MULTIPLY TRUE_DIVIDE FLOOR_DIVIDE MODULO POWER MATRIX_MULTIPLY "
    "AND OR XOR LSHIFT RSHIFT"
)
# For Python 3.10 to 3.14: each instruction's usage, and how many operands it takes from the stack.
INSTRUCTIONS: dict[str, tuple[Usage, int]] = {
    **_list_instructions(
        Usage.TRANSFER,
        0,
        """
        NOP RESUME CACHE EXTENDED_ARG NOT_TAKEN POP_TOP PUSH_NULL COPY SWAP DUP_TOP DUP_TOP_TWO
        ROT_TWO ROT_THREE ROT_FOUR ROT_N LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT
        LOAD_ASSERTION_ERROR LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW
        LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW STORE_FAST STORE_FAST_LOAD_FAST
        STORE_FAST_STORE_FAST DELETE_FAST MAKE_CELL COPY_FREE_VARS LOAD_CLOSURE LOAD_DEREF
        STORE_DEREF MAKE_FUNCTION SET_FUNCTION_ATTRIBUTE LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR
        PRECALL KW_NAMES CALL CALL_KW CALL_FUNCTION CALL_FUNCTION_KW CALL_METHOD CALL_INTRINSIC_1
        RETURN_VALUE RETURN_CONST BUILD_TUPLE BUILD_LIST BUILD_SET BUILD_MAP BUILD_CONST_KEY_MAP
        BUILD_SLICE BUILD_STRING LIST_APPEND LIST_TO_TUPLE MAP_ADD SET_UPDATE JUMP_FORWARD
        JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_ABSOLUTE POP_JUMP_IF_NONE
        POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
        POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE FOR_ITER END_FOR POP_ITER GEN_START
        RETURN_GENERATOR YIELD_VALUE YIELD_FROM SEND END_SEND SETUP_FINALLY POP_BLOCK RAISE_VARARGS
        RERAISE PUSH_EXC_INFO CHECK_EXC_MATCH JUMP_IF_NOT_EXC_MATCH POP_EXCEPT IMPORT_FROM SET_ADD
        """,
    ),
    **_list_instructions(Usage.OPERATOR, 1, "UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT"),
    **_list_instructions(Usage.OPERATOR, 2, "BINARY_OP"),
    **{
        f"{prefix}_{name}": (Usage.OPERATOR, 2)
        for prefix in ("BINARY", "INPLACE")
        for name in _OPERATORS.split()
    },
    **_list_instructions(
        Usage.TRUTH,
        1,
        """
        TO_BOOL UNARY_NOT JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP POP_JUMP_IF_TRUE
        POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
        POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE
        """,
    ),
    **_list_instructions(
        Usage.ITERATION,
        1,
        "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND DICT_MERGE DICT_UPDATE",
    ),
    **_list_instructions(Usage.ITERATION, 2, "CALL_FUNCTION_EX"),
    **_list_instructions(Usage.SUBSCRIPT, 2, "BINARY_SUBSCR DELETE_SUBSCR"),
    **_list_instructions(Usage.ITEM_ASSIGNMENT, 2, "STORE_SUBSCR"),
    **_list_instructions(Usage.SUBSCRIPT, 3, "BINARY_SLICE STORE_SLICE"),
    **_list_instructions(Usage.COMPARISON, 2, "COMPARE_OP"),
    **_list_instructions(Usage.MEMBERSHIP, 2, "CONTAINS_OP"),
    **_list_instructions(Usage.IDENTITY, 2, "IS_OP"),
    **_list_instructions(Usage.FORMATTING, 1, "FORMAT_VALUE FORMAT_SIMPLE CONVERT_VALUE"),
    **_list_instructions(Usage.FORMATTING, 2, "FORMAT_WITH_SPEC"),
    **_list_instructions(Usage.CONTEXT, 1, "SETUP_WITH BEFORE_WITH LOAD_SPECIAL"),
    **_list_instructions(Usage.ASSIGNMENT, 2, "STORE_ATTR"),
    **_list_instructions(Usage.IMPORT, 2, "IMPORT_NAME"),
    **_list_instructions(Usage.GLOBAL, 0, "LOAD_GLOBAL"),
}


class CallRule(Enum):
    """The condition under which a callable that Dynamo does not interpret is accepted."""

    STRUCTURAL = auto()  # it moves or counts its arguments, whatever they are
    KEYED = auto()  # the same, but it compares its first argument with a container's keys
    HIGHER_ORDER = auto()  # it calls an argument
    ARITHMETIC = auto()  # on constants, sizes or tensors
    NUMERIC = auto()  # on constants or sizes
    CONSTANT = auto()  # on constants only
    QUERY = auto()  # it reads global state, so the guard calls it again
    COMPILER_QUERY = auto()  # the same, but only the unfused model answers False, not Dynamo
    MODE = auto()  # it reads or sets the grad mode or autocast, which every guard checks
    STRIDES = auto()  # on the graph's inputs only: a fake tensor's strides can be wrong
    TENSOR_OPERATION = auto()  # Dynamo must record this very call as a node


# The operators that sizes may take part in. The graph repeats them on Python's numbers.
SIZE_OPERATORS = frozenset(
    (
        *_get_attributes(operator, "add sub mul floordiv mod truediv pow neg pos abs and_ or_"),
        *_get_attributes(operator, "iadd isub imul ifloordiv imod itruediv not_ getitem"),
        *_get_attributes(operator, "eq ne lt le gt ge lshift rshift"),
        *_get_attributes(math, "ceil floor sqrt"),
        *_get_attributes(torch, "sym_int sym_float sym_min sym_max sym_not sym_sum sym_sqrt"),
        *(abs, min, max, getattr, "size", "numel", "stride", torch.numel, torch.Size),
    )
)

OVERRIDE_QUERIES = _get_attributes(
    torch.overrides, "has_torch_function has_torch_function_unary has_torch_function_variadic"
)
_CALLABLES = {
    CallRule.STRUCTURAL: (
        *(len, range, slice, type, callable, isinstance, issubclass, super, iter, next),
        *(tuple, list, dict, OrderedDict, set, zip, enumerate, reversed, any, all, typing.cast),
        *_get_attributes(itertools, "chain repeat product islice zip_longest"),
        *_get_attributes(object, "__new__ __init__"),
        *_get_attributes(list, "append extend insert pop reverse copy clear"),
        *_get_attributes(dict, "__init__ keys values items copy update"),
        *_get_attributes(OrderedDict, "__init__ keys values items copy update"),
        *_get_attributes(Tensor, "size dim ndimension numel nelement element_size get_device"),
        *_get_attributes(Tensor, "is_floating_point is_complex"),
        *_get_attributes(torch, "Size numel is_tensor is_floating_point is_complex"),
        *(*OVERRIDE_QUERIES, torch.Size.numel, torch.jit.annotate),
        *(tuple.__new__, functools.partial, *tracing.TUPLE_HELPERS, tracing.torch_assert),
        *(contextlib.nullcontext, dynamo.log_api_usage),
    ),
    CallRule.KEYED: (
        *_get_attributes(dict, "get pop setdefault __getitem__ __setitem__ __contains__"),
        *_get_attributes(OrderedDict, "pop setdefault __setitem__ __delitem__"),
        *_get_attributes(set, "add discard"),
    ),
    CallRule.HIGHER_ORDER: (map, filter, functools.reduce),
    CallRule.ARITHMETIC: (
        *(sum, abs, math.prod),
        *_get_attributes(operator, "add sub mul truediv floordiv neg matmul iadd imul index"),
    ),
    CallRule.NUMERIC: (int, float, bool, min, max, math.ceil, math.floor, math.sqrt, Tensor.tolist),
    CallRule.CONSTANT: (
        *(round, divmod, pow, str, repr, format, sorted, complex, frozenset),
        *_get_attributes(tuple, "index count"),
        *_get_attributes(list, "index count remove sort"),
        *_get_attributes(torch, "device finfo iinfo promote_types"),
        *filter(callable, vars(math).values()),
        *(m for cls in (str, bytes, int, float, range, slice) for m in vars(cls).values()),
    ),
    CallRule.QUERY: (
        *(torch.jit.is_scripting, torch.jit.is_tracing, tracing.get_tracing_state),
        *(torch.onnx.is_in_onnx_export, torch.are_deterministic_algorithms_enabled),
        *(torch.cuda.is_available, torch.distributed.is_available, torch.get_default_dtype),
    ),
    CallRule.COMPILER_QUERY: (
        *_get_attributes(torch.compiler, "is_compiling is_dynamo_compiling is_exporting"),
        *(tracing.is_compiling_alias, is_jit_tracing),
    ),
    CallRule.MODE: (
        *_get_attributes(torch, "no_grad enable_grad set_grad_enabled is_grad_enabled autocast"),
        *_get_attributes(torch, "is_autocast_enabled get_autocast_dtype is_autocast_cache_enabled"),
        *(torch.cuda.amp.autocast, torch.cpu.amp.autocast),
    ),
    CallRule.STRIDES: (Tensor.stride, Tensor.is_contiguous),
}
# By id, since a callable need not be hashable. An earlier rule takes precedence.
_RULES = {id(f): rule for rule, group in reversed(_CALLABLES.items()) for f in group if callable(f)}

TENSOR_ATTRIBUTES = frozenset(
    (
        *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cpu", "is_cuda"),
        *("is_meta", "is_sparse", "is_nested", "is_quantized", "data", "T", "mT", "real", "imag"),
        *("H", "mH", "__class__"),
    )
)
_OPERATION_NAMESPACES = *tracing.NATIVE_NAMESPACES, functional, torch.functional, Tensor


def get_call_rule(function: Any) -> CallRule | None:
    if rule := _RULES.get(id(function)):
        return rule
    cls = type(function)
    if issubclass(cls, tracing.OPERATOR_TYPES):
        return CallRule.TENSOR_OPERATION
    if cls is FunctionType and not function.__globals__.get("__name__", "").startswith("torch."):
        return None  # a user's replacement may have taken an operation's name
    if cls in (FunctionType, type(len), *C_METHOD_TYPES) and function not in vars(object).values():
        name = function.__name__
        if any(getattr(namespace, name, None) is function for namespace in _OPERATION_NAMESPACES):
            return CallRule.TENSOR_OPERATION
    return None
