"""Runs a capture in a thread of its own, so that it shares no thread-local state with its caller.

Signal handlers run only in the main thread. Their exceptions thus never arise inside Dynamo, which
would catch them, or inside torch's C++ callbacks, where they would abort the process.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch

from ..._compat.module_calls import is_cudnn_deterministic, is_cudnn_enabled

Result = TypeVar("Result")

_ACCELERATOR = torch.accelerator.current_accelerator()
AUTOCAST_DEVICES = (
    *{"cpu": None, "cuda": None, _ACCELERATOR.type if _ACCELERATOR else "cpu": None},
)


class Modes(NamedTuple):
    """The state of torch that every trace depends on."""

    is_grad_enabled: bool
    is_inference: bool
    is_autocast_cache_enabled: bool
    autocast_enabled: list[bool]  # for each of AUTOCAST_DEVICES
    autocast_dtypes: list[torch.dtype]  # which `with autocast()` uses, even while it is disabled
    cuda_device: int | None
    default_dtype: torch.dtype
    is_cudnn_enabled: bool
    is_deterministic: bool


def get_modes(uses_cuda: bool) -> tuple[Any, ...]:
    """The fields of Modes. Every call checks them, and a plain tuple is faster."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_cache_enabled(),
        [*map(torch.is_autocast_enabled, AUTOCAST_DEVICES)],
        [*map(torch.get_autocast_dtype, AUTOCAST_DEVICES)],
        torch.cuda.current_device() if uses_cuda else None,
        torch.get_default_dtype(),
        is_cudnn_enabled(),
        torch.are_deterministic_algorithms_enabled() or is_cudnn_deterministic(),
    )


def set_thread_modes(modes: Modes) -> None:
    """Sets the thread-local ones, but for inference mode, in which fake tensors have no version."""
    torch.set_grad_enabled(modes.is_grad_enabled)
    torch.set_autocast_cache_enabled(modes.is_autocast_cache_enabled)
    settings = zip(AUTOCAST_DEVICES, modes.autocast_enabled, modes.autocast_dtypes, strict=True)
    for device, is_enabled, dtype in settings:
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)
    if modes.cuda_device is not None and modes.cuda_device != torch.cuda.current_device():
        torch.cuda.set_device(modes.cuda_device)


@contextmanager
def suppress_logs() -> Iterator[None]:
    """Suppresses torch's logs and all warnings, but unlike catch_warnings only in this thread."""
    muted = {threading.get_ident()}

    def should_emit_record(record: logging.LogRecord) -> bool:
        return record.thread not in muted or record.levelno < logging.WARNING

    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("torch")]
    handlers = {handler for name in names for handler in logging.getLogger(name).handlers}
    in_this_thread = SimpleNamespace(match=lambda message: threading.get_ident() in muted)
    filters: Any = warnings.filters
    filters.insert(0, ignoring := ("ignore", in_this_thread, Warning, None, 0))
    for handler in handlers:
        handler.addFilter(should_emit_record)
    try:
        yield
    finally:
        muted.clear()  # another thread may have copied the filters
        filters[:] = [each for each in filters if each is not ignoring]
        for handler in handlers:
            handler.removeFilter(should_emit_record)


def run_in_thread(function: Callable[[threading.Event], Result]) -> Result | Exception:
    """Returns function(cancelled), or the exception that it raised.

    An exception that this call raises is a signal handler's. `cancelled` is then set.
    """
    records: list[Result | Exception] = []
    cancelled, finished = threading.Event(), threading.Event()

    def run() -> None:
        try:
            with suppress_logs():
                records.append(function(cancelled))
        except Exception as error:
            records.append(error)
        finally:
            finished.set()

    thread = threading.Thread(target=run, name="torch_paddle_ops capture", daemon=False)
    try:
        thread.start()
        finished.wait()  # an interrupted join() would mark the running thread as ended
    finally:
        cancelled.set()
        if thread.is_alive():
            thread.join()
    return records.pop()
