"""Accepts an `import` statement inside a function if it only looks up modules that are loaded."""

import builtins
import sys
from importlib.util import resolve_name
from types import BuiltinFunctionType, ModuleType
from typing import Any

from ..._compat.tracing import MISSING, Frame, is_module_initializing
from ..errors import UnsupportedGraphError
from .guards import GuardBuilder


def _add_loaded_module(guards: GuardBuilder, name: str) -> Any:
    module = guards.add_entry(f"{guards.bind(sys)}.modules", sys.modules, name)
    # The import would wait for a module whose own import may be waiting for this trace.
    if not issubclass(type(module), ModuleType) or is_module_initializing(module):
        raise UnsupportedGraphError(f"imports {name}, which is not loaded yet")
    return module


def check_import(
    guards: GuardBuilder, frame: Frame, name: str, level: int, from_names: tuple[str, ...] | None
) -> None:
    importer = guards.add_entry(guards.bind(frame.builtins), frame.builtins, "__import__")
    if type(importer) is not BuiltinFunctionType or importer is not builtins.__import__:
        raise UnsupportedGraphError(f"imports {name} through a replaced __import__")
    if level:
        package = guards.add_entry(guards.bind(frame.globals), frame.globals, "__package__")
        if type(package) is not str or not package or level > package.count(".") + 1:
            raise UnsupportedGraphError("has a relative import outside a package")
        name = resolve_name("." * level + name, package)
    module = _add_loaded_module(guards, name)
    if not from_names:
        _add_loaded_module(guards, name.partition(".")[0])  # which is the statement's result
    for attribute in from_names or ():
        if guards.add_entry(guards.bind(vars(module)), vars(module), attribute) is MISSING:
            raise UnsupportedGraphError(f"imports {name}.{attribute}, which is not loaded yet")
