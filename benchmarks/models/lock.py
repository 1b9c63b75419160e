"""Lets one process at a time use the device, while the others compile."""

import fcntl
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler

_COMPILE_TRIGGERS = CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD


class DeviceLock:
    """A file lock, which the operating system releases if its process dies."""

    def __init__(self, path: Path, device: str) -> None:
        self._file, self._device = path.open("w"), device
        self.wait_seconds = 0.0  # the total time blocked in `acquire`

    def acquire(self) -> None:
        start = time.perf_counter()
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.wait_seconds += time.perf_counter() - start

    def release(self) -> None:
        try:
            torch.get_device_module(self._device).synchronize()
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    @contextmanager
    def hold(self, release_while_compiling: bool) -> Iterator[None]:
        """Autotuning and CUDA graph recording follow a compilation, so they keep the lock."""

        def on_compile_start(arguments: CallbackArgs) -> None:
            if release_while_compiling and arguments.callback_trigger in _COMPILE_TRIGGERS:
                self.release()

        def on_compile_end(_: CallbackArgs) -> None:
            self.acquire()  # returns at once if this process has the lock

        self.acquire()
        callback_handler.register_start_callback(on_compile_start)
        callback_handler.register_end_callback(on_compile_end)
        try:
            yield
        finally:
            torch.compiler.reset()  # removes the callbacks, and frees Inductor's CUDA graphs
            try:
                gc.collect()
                torch.cuda.empty_cache()
            finally:
                self.release()
