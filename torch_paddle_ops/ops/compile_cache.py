"""Keeps torch.compile's disk cache, which knows an operator only by name, from serving old code."""

import hashlib
from pathlib import Path

import torch

from .. import __version__
from .._compat.core import extend_compile_cache_key, is_compile_tracing

# Read at import: the files may be upgraded while this process still runs the old ones.
_SOURCES = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
_KEY = f"{__version__} {hashlib.sha256(_SOURCES).hexdigest()}"
del _SOURCES


def add_sources_to_cache_key() -> None:
    """Dynamo runs decompositions on fake tensors before the cache lookup, so they call this.

    Doing it at import would load Inductor, and reach only the importing thread's settings.
    """
    if is_compile_tracing():
        extend_compile_cache_key("torch_paddle_ops", _KEY)


def add_autocast_to_cache_key() -> None:
    """torch 2.10 and 2.11 key only on whether autocast is on, and use float16 code for bfloat16."""
    dtypes = [torch.get_autocast_dtype(device) for device in ("cpu", "cuda")]
    extend_compile_cache_key("torch_paddle_ops autocast", str(dtypes))
