"""Interprets the pickle opcodes for data, in time and memory proportional to their count.

Python's unpickler allocates whatever size a file states, and hashes whatever it uses as a key.
This one never recurses, hashes only short strings, and calls only the constructors below.
"""

import pickle
import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .arrays import Array, Dtype, Latin1Bytes
from .errors import CheckpointError, format_value
from .limits import MAX_NAME_LENGTH, BoundedReader


@dataclass(slots=True, eq=False, repr=False)
class UnhashedKey:
    """Wraps each dict key that is not a string, so that it hashes by identity.

    Hashing a nested tuple can overflow the C stack or take exponential time, and numbers can be
    chosen to collide.
    """

    value: Any


class UnhashedSet(list[Any]):
    """The members of a set or frozenset."""

    __slots__ = ()


def get_type_name(value: Any) -> str:
    """The name of the type that a value or key had when it was pickled."""
    value = value.value if isinstance(value, UnhashedKey) else value
    return "set" if isinstance(value, UnhashedSet) else type(value).__name__


def _make_code_error(name: str) -> CheckpointError:
    return CheckpointError(
        f"names {name}; only arrays and built-in containers are read, and no code is run"
    )


def _evaluate_data(source: Any, variables: Any = None) -> Any:
    """Paddle pickles a static graph's tensor as eval("data", {"data": array})."""
    if source != "data":
        raise _make_code_error("builtins.eval")
    return check_type(variables, dict)["data"]


def check_type(value: Any, *expected: type) -> Any:
    if type(value) not in expected:
        raise TypeError(f"found a value of type {get_type_name(value)}")
    return value


def _group_in_pairs(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


def set_items(target: Any, items: list[Any]) -> None:
    """`items` alternates keys and values."""
    check_type(target, dict)
    for key, value in _group_in_pairs(items):
        if isinstance(key, str) and len(key) > MAX_NAME_LENGTH:
            raise CheckpointError(
                f"has the key {format_value(key)} of {len(key)} characters; "
                f"the limit is {MAX_NAME_LENGTH}"
            )
        target[key if isinstance(key, str) else UnhashedKey(key)] = value


def _add_items(target: Any, items: list[Any]) -> None:
    check_type(target, list, UnhashedSet).extend(items)


def _set_state(target: Any, state: Any) -> None:
    if isinstance(target, Array):
        _, target.shape, target.dtype, is_column_major, target.data = check_type(state, tuple)
        target.is_column_major = bool(is_column_major)
    elif isinstance(target, Dtype):
        target.is_big_endian = check_type(state, tuple)[1] == ">"
    else:  # an OrderedDict's attributes are not entries
        check_type(target, dict)


# Opcodes that push their own argument.
_LITERALS = (
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("SHORT_BINSTRING", "BINSTRING", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8"),
)
_UNSET = object()


class Unpickler:
    def __init__(self, reader: BoundedReader) -> None:
        self._reader = reader
        self._stack: list[Any] = []
        self._marks: list[int] = []  # the stack's length at each MARK
        self._memo: list[Any] = []  # in a dict, indices could be chosen to collide
        self._constructors: dict[str, Callable[..., Any]] = {
            "numpy.ndarray": lambda *_: Array(),
            "numpy.dtype": lambda code, *_: Dtype(code),
            "numpy.core.multiarray._reconstruct": lambda *_: Array(),
            "numpy.core.multiarray.scalar": lambda dtype, data: Array(data, dtype, is_scalar=True),
            "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order: Array(
                data, dtype, shape, order == "F"
            ),
            "_codecs.encode": lambda text, _: Latin1Bytes(check_type(text, str)),
            "builtins.bytes": lambda: b"",
            "builtins.eval": _evaluate_data,
            "builtins.tuple": lambda items=(): tuple(self._count_items(items)),
            "builtins.set": self._make_set,
            "builtins.frozenset": self._make_set,
            "collections.OrderedDict": self._make_dict,
        }

    def load(self) -> Any:
        """Reads one pickle, and leaves the file's position just after it."""
        reader, push, handlers = self._reader, self._stack.append, self._make_handlers()
        dispatch: dict[Any, Any] = {
            opcode.code.encode("latin-1"): (handlers[opcode.name], opcode.arg)
            for opcode in pickletools.opcodes
            if opcode.name in handlers
        }
        # These carry the arrays of protocols 5, 2 and 0, of which pickletools would make copies.
        dispatch[pickle.BYTEARRAY8] = partial(self._push_sized, reader.read, 8), None
        dispatch[pickle.BINUNICODE] = partial(self._push_sized, reader.read_text, 4), None
        dispatch[pickle.UNICODE] = lambda: push(reader.read_text_line("raw_unicode_escape")), None
        dispatch[pickle.STRING] = lambda: push(reader.read_text_line("unicode_escape")[1:-1]), None
        try:
            while (code := reader.read(1)) != pickle.STOP:
                reader.count_opcodes(1)
                if code not in dispatch:
                    raise ValueError(f"the pickle opcode {code!r} is not supported")
                handler, argument = dispatch[code]
                if argument is None:
                    handler()
                else:
                    handler(argument.reader(reader))
            return self._stack.pop()
        finally:
            self._memo.clear()  # it refers to every array's data

    def _make_handlers(self) -> dict[str, Callable[..., Any]]:
        """Maps each opcode's name to a function of its argument, if it has one."""
        push, pop, pop_marked = self._stack.append, self._stack.pop, self._pop_marked
        return {
            **dict.fromkeys(_LITERALS, push),
            **dict.fromkeys(("PROTO", "FRAME"), lambda _: None),
            **dict.fromkeys(("PUT", "BINPUT", "LONG_BINPUT"), self._store_in_memo),
            **dict.fromkeys(("GET", "BINGET", "LONG_BINGET"), self._push_from_memo),
            "MEMOIZE": lambda: self._memo.append(self._stack[-1]),
            "NONE": lambda: push(None),
            "NEWTRUE": lambda: push(True),
            "NEWFALSE": lambda: push(False),
            "EMPTY_TUPLE": lambda: push(()),
            "EMPTY_LIST": lambda: push([]),
            "EMPTY_DICT": lambda: push({}),
            "EMPTY_SET": lambda: push(UnhashedSet()),
            "MARK": lambda: self._marks.append(len(self._stack)),
            "POP": pop,
            "POP_MARK": pop_marked,
            "TUPLE1": lambda: push((pop(),)),
            "TUPLE2": lambda: push((pop(-2), pop())),
            "TUPLE3": lambda: push((pop(-3), pop(-2), pop())),
            "TUPLE": lambda: push(tuple(pop_marked())),
            "LIST": lambda: push(pop_marked()),
            "DICT": lambda: push(self._make_dict(_group_in_pairs(pop_marked()))),
            "FROZENSET": lambda: push(UnhashedSet(pop_marked())),
            "APPEND": lambda: self._update_top(_add_items, [pop()]),
            "APPENDS": lambda: self._update_top(_add_items, pop_marked()),
            "ADDITEMS": lambda: self._update_top(_add_items, pop_marked()),
            "SETITEM": lambda: self._update_top(set_items, [pop(-2), pop()]),
            "SETITEMS": lambda: self._update_top(set_items, pop_marked()),
            "BUILD": lambda: self._update_top(_set_state, pop()),
            "GLOBAL": lambda names: push(self._get_constructor(*names.split(" ", 1))),
            "STACK_GLOBAL": lambda: push(self._get_constructor(pop(-2), pop())),
            # Only the constructors, of all values on the stack, are callable.
            "REDUCE": lambda: push(pop(-2)(*self._count_items(pop()))),
        }

    def _push_sized(self, read: Callable[[int], Any], prefix_bytes: int) -> None:
        """Pushes a value whose size precedes it as an integer of `prefix_bytes`."""
        self._stack.append(read(int.from_bytes(self._reader.read(prefix_bytes), "little")))

    def _store_in_memo(self, index: int) -> None:
        # Picklers number the entries consecutively, so a real file skips at most index 0.
        if (skipped_count := index - len(self._memo)) >= 0:
            self._reader.count_opcodes(skipped_count)
            self._memo += [_UNSET] * (skipped_count + 1)
        self._memo[index] = self._stack[-1]

    def _push_from_memo(self, index: int) -> None:
        if index >= len(self._memo) or self._memo[index] is _UNSET:
            raise ValueError(f"the memo has no index {index}")
        self._stack.append(self._memo[index])

    def _pop_marked(self) -> list[Any]:
        start = self._marks.pop()
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _update_top(self, update: Callable[[Any, Any], None], argument: Any) -> None:
        update(self._stack[-1], argument)

    def _count_items(self, items: Any) -> Any:
        """Through the memo, a few opcodes could copy a long sequence any number of times."""
        self._reader.count_opcodes(len(check_type(items, tuple, list)))
        return items

    def _make_set(self, items: Any = ()) -> UnhashedSet:
        return UnhashedSet(self._count_items(items))

    def _make_dict(self, pairs: Any = ()) -> dict[Any, Any]:
        """Python 2 passes an OrderedDict its items."""
        result: dict[Any, Any] = {}
        for key, value in self._count_items(pairs):
            set_items(result, [key, value])
        return result

    def _get_constructor(self, module: Any, attribute: Any) -> Callable[..., Any]:
        name = ".".join(check_type(part, str)[:MAX_NAME_LENGTH] for part in (module, attribute))
        current_name = name.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        if current_name not in self._constructors:
            raise _make_code_error(name)
        return self._constructors[current_name]
