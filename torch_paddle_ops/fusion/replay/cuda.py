"""All that replay asks of CUDA. The tests substitute an emulation that runs on the CPU."""

import ctypes
import gc
import sys
import sysconfig
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch.nn import functional

from ..._compat import cuda_graphs
from ..capture.thread import suppress_logs

MAX_MEMORY_FRACTION = 0.75  # of the GPU, for the recordings plus the process's peak so far
MAX_RECORDED_FRACTION = 1 / 6  # for the recordings alone: an optimizer's state may not exist yet
MAX_DEVICE_TIME_RATIO = 1.5  # to the host's time, for a call that counts as bound by the host
_LIBRARY_PATHS = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_BACKGROUND_MODULES = "torch.utils.data.", "torch._inductor.", "torch.multiprocessing."


def _may_call_cuda(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").startswith(_BACKGROUND_MODULES):
        return False
    return "torch" in frame.f_globals or not frame.f_code.co_filename.startswith(_LIBRARY_PATHS)


class _CaptureStream:
    """A stream that no other code has, since cuBLAS keeps a workspace for each stream.

    A recording stores the workspace's address, and Inductor frees all workspaces. So they are
    allocated from a pool that is never released, and that serves nothing else.
    """

    def __init__(self, index: int) -> None:
        handle, non_blocking = ctypes.c_void_p(), 1
        if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), non_blocking):
            raise RuntimeError(f"cuStreamCreate returned {status}")
        self.stream = torch.cuda.ExternalStream(handle.value or 0, index)
        self._workspace_pool = torch.cuda.graph_pool_handle()

    def allocate_workspaces(self, for_backward: bool) -> None:
        def call_cublas(*gradients: Any) -> None:
            functional.linear(matrix, matrix, matrix[0])  # cuBLASLt has its own workspace
            torch.mm(matrix, matrix)

        with cuda_graphs.suspend_transforms():
            matrix = torch.zeros(16, 16, device=self.stream.device, dtype=torch.float32)
        with (
            cuda_graphs.suspend_transforms(),
            cuda_graphs.allocate_to_pool(self.stream.device_index, self._workspace_pool),
        ):
            call_cublas()
            if for_backward:  # autograd's thread has other handles
                leaf = matrix[0, 0].clone().requires_grad_()
                leaf.register_hook(call_cublas)
                leaf.clone().backward()


@cache
def _get_capture_stream(index: int, replay_stream: int) -> _CaptureStream:
    """Recordings that share a workspace all replay on one stream, and so never concurrently."""
    return _CaptureStream(index)


class Device:
    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index

    def get_state_key(self) -> Hashable:
        """The stream, and the settings that choose kernels."""
        return cuda_graphs.get_raw_stream(self._index), cuda_graphs.get_kernel_settings()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def get_random_state(self) -> torch.Tensor:
        return torch.cuda.default_generators[self._index].get_state()

    def set_random_state(self, state: torch.Tensor) -> None:
        torch.cuda.default_generators[self._index].set_state(state)

    def get_recording_obstacle(self) -> str | None:
        if self._index != torch.cuda.current_device():
            return "its GPU is not the current device"
        if torch.version.hip or torch.cuda.get_allocator_backend() != "native":
            return "it needs CUDA and PyTorch's native allocator"
        if cuda_graphs.is_profiler_enabled():
            return "the profiler is active"
        # During a capture, another thread's random numbers or synchronization would raise.
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        stacks = (frame for top in frames.values() for frame, _ in traceback.walk_stack(top))
        if threading.current_thread() is not threading.main_thread() or any(
            map(_may_call_cuda, stacks)
        ):
            return "another thread may use CUDA while it is recorded"
        return None

    def is_memory_short(self, recorded_bytes: int) -> bool:
        free, total = torch.cuda.mem_get_info(self._index)
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)
        limit = total * torch.cuda.get_per_process_memory_fraction(self._index)
        capacity = min(limit, free + stats["reserved_bytes"]["all"]["current"])
        peak = stats["allocated_bytes"]["all"]["peak"]
        limit = min(MAX_MEMORY_FRACTION * capacity - peak, MAX_RECORDED_FRACTION * capacity)
        return recorded_bytes > limit

    def get_reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._index)

    def time_call(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], bool]]:
        """Returns the result, and a function that tells later whether the host was the limit."""
        stream = torch.cuda.current_stream(self._index)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream.record_event().synchronize()  # a full launch queue would block the host
        start.record(stream)
        start_time = time.perf_counter()
        result = function()
        host_milliseconds = 1e3 * (time.perf_counter() - start_time)
        end.record(stream)

        def is_host_bound() -> bool:
            end.synchronize()
            return start.elapsed_time(end) < MAX_DEVICE_TIME_RATIO * host_milliseconds

        return result, is_host_bound

    @contextmanager
    def use_capture_stream(self, has_backward: bool = False) -> Iterator[None]:
        current = torch.cuda.current_stream(self._index)
        capture_stream = _get_capture_stream(self._index, current.cuda_stream)
        capture_stream.stream.wait_stream(current)
        try:
            with torch.cuda.stream(capture_stream.stream):
                capture_stream.allocate_workspaces(has_backward)
                yield
        finally:
            current.wait_stream(capture_stream.stream)

    @contextmanager
    def record_graphs(self, has_backward: bool) -> Iterator[Callable[..., Any]]:
        """Yields capture(function), which returns a replay function and function's result.

        The graphs share one memory pool, and must be replayed in the order of their capture.
        """
        replay_stream = torch.cuda.current_stream(self._index)
        pool, was_collecting = torch.cuda.graph_pool_handle(), gc.isenabled()

        def capture(function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
            graph = torch.cuda.CUDAGraph()
            try:
                _begin_capture(graph, pool)
                result = function()
                graph.capture_end()
            except BaseException:
                _abort_capture(graph, self._index, pool)
                raise
            streams = torch.cuda.current_stream(), replay_stream
            weakref.finalize(graph, _order_after_replays, *streams).atexit = False
            return graph.replay, result

        with ExitStack() as stack:
            stack.callback(gc.enable if was_collecting else gc.disable)
            gc.disable()  # destroying another CUDA graph would invalidate the capture
            stack.enter_context(suppress_logs())
            stack.enter_context(self.use_capture_stream(has_backward))
            torch.cuda.empty_cache()  # the pool cannot use the blocks that the warm-up cached
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")  # raises before CUDA sees the call
            yield capture


def _order_after_replays(capture_stream: Any, replay_stream: Any) -> None:
    """Before it unmaps an expandable segment, the allocator waits only for the capture stream."""
    if torch.cuda.is_initialized():  # which a forked child is not
        with torch.cuda.stream(replay_stream):
            if not torch.cuda.is_current_stream_capturing():
                capture_stream.wait_stream(replay_stream)


def _begin_capture(graph: torch.cuda.CUDAGraph, pool: Any = None) -> None:
    # This may allocate the generator's seed tensors, which later graphs mutate in any mode.
    with torch.inference_mode(False):
        graph.capture_begin(pool, capture_error_mode="thread_local")


def _abort_capture(graph: torch.cuda.CUDAGraph, index: int, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # An invalidated capture leaves the allocator and the generator in capture mode.
        with suppress(RuntimeError):
            cuda_graphs.end_allocate_to_pool(index, pool)
        _begin_capture(empty_graph := torch.cuda.CUDAGraph())
        empty_graph.capture_end()


@cache
def get_device(device: torch.device) -> Device | None:
    return Device(device) if device.type == "cuda" else None
