"""The fusion patterns. Each module here has its checks, its lowering and a PATTERNS list."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from ..types import FusionPattern


@cache
def load_patterns() -> list[FusionPattern]:
    modules = (import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__))
    patterns = (pattern for module in modules for pattern in module.PATTERNS)
    return sorted(patterns, key=lambda pattern: pattern.priority)
