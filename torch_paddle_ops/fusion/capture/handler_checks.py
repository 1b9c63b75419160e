"""Whether an error in a graph's node may skip the exception handlers of the traced code."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType

from ..._compat.module_calls import MODULE_CALL_METHODS
from ..._compat.tracing import CallerFrame

_MODULE_CALL_CODE = [method.__code__ for method in MODULE_CALL_METHODS]
_IGNORED_INSTRUCTIONS = "PUSH_EXC_INFO", "TO_BOOL", "EXTENDED_ARG", "NOP"


def _get_condition(instructions: list[dis.Instruction], offset: int) -> str | None:
    """The local variable `name`, if the handler at this offset is all of `finally: if name: …`."""

    def get_instructions_from(start: int) -> list[dis.Instruction]:
        following = (each for each in instructions if each.offset >= start)
        return [each for each in following if each.opname not in _IGNORED_INSTRUCTIONS]

    load, *others = get_instructions_from(offset)
    if not (load.opname.startswith("LOAD_FAST") and type(load.argval) is str):
        return None
    jump = others[0]
    is_branch = jump.opname.startswith("POP_JUMP") and jump.opname.endswith("IF_FALSE")
    reraises = is_branch and get_instructions_from(jump.argval)[0].opname == "RERAISE"
    return load.argval if reraises else None


@lru_cache(1024)
def _get_handler_conditions(code: CodeType) -> list[str | None]:
    """For each `except` or `finally`. A `with` is a handler too, but does not count."""
    instructions, offsets = [*dis.get_instructions(code)], []
    for instruction, following in pairwise(instructions):
        if instruction.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START":
            offsets.append(instruction.offset)
        elif instruction.opname == "SETUP_FINALLY":  # in Python 3.10
            offsets.append(instruction.argval)
    return [_get_condition(instructions, offset) for offset in offsets]


def has_active_handler(frame: CallerFrame) -> bool:
    """Without PEFT, diffusers' forwards have a `finally` whose condition is False."""
    if frame.code in _MODULE_CALL_CODE:  # whose handler is only for hooks
        return False
    conditions = _get_handler_conditions(frame.code)
    return any(name is None or frame.get_local_value(name) is not False for name in conditions)
