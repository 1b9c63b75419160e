"""Decides for each call whether to replay it, record it first, or run its graph from Python."""

import signal
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat.core import get_storage_id, has_saved_tensor_hooks
from ..errors import logger
from ..report import FusionReport, ReplayRecord
from .autograd import replay_call
from .eligibility import RecordingError, ReplayableGraph
from .recording import Recording, can_copy_layout
from .speculation import Predictor

MAX_RECORDING_COUNT = 6  # for a model
WARMUP_CALL_COUNT = 3  # with one signature, among a module's last HISTORY_LENGTH calls
HISTORY_LENGTH = 12
MIN_IDLE_CALL_COUNT = 256  # after which a recording may be evicted
# A recording costs a few steps and one token. Replays earn tokens, and so do other calls, slowly.
MAX_TOKEN_COUNT, REPLAYS_PER_TOKEN, CALLS_PER_TOKEN = 8, 16, 512
MEMORY_CHECK_INTERVAL = 256  # calls

_REPLAYED = ReplayRecord(True, "")
_MEMORY_IS_SHORT = "GPU memory is short"


@dataclass(eq=False)
class _Signature:
    """What is known of the calls with one graph, set of addresses, shapes, stream and settings."""

    recordings: list[Recording] = field(default_factory=list)
    is_host_bound: Callable[[], bool] | None = None
    grad_strides: dict[int, Any] | None = None  # from a backward that reached every output
    rejection_reason: str = ""
    last_call: int = 0


def _observe_backward(signature: _Signature, outputs: Sequence[Any]) -> None:
    tensors = {i: x for i, x in enumerate(outputs) if isinstance(x, Tensor) and x.requires_grad}
    strides: dict[int, Any] = {}
    output_count, reference = len(tensors), weakref.ref(signature)

    def record_strides(index: int, output_nr: int, gradients: Any) -> None:
        if (grad := gradients[output_nr]) is not None and not torch.is_grad_enabled():
            is_usable = grad.layout is torch.strided and can_copy_layout(grad)
            strides[index] = grad.stride() if is_usable else None
            if len(strides) == output_count and (target := reference()):
                target.grad_strides = strides

    for index, out in tensors.items():
        if out.grad_fn is not None:
            out.grad_fn.register_prehook(partial(record_strides, index, out.output_nr))
    if not tensors:
        signature.grad_strides = strides


def _release_recordings(reference: Callable[[], _Signature | None], storage: Any) -> None:
    if signature := reference():
        signature.recordings = []


def _get_call_rejection_reason(signature: _Signature, graph: ReplayableGraph, inputs: Any) -> Any:
    if not signature.recordings:
        return None
    recording = signature.recordings[0]
    if any(get_storage_id(inputs[index]) in recording.mutated_storages for index in graph.copied):
        return "an argument views a buffer that the call mutates"
    if not recording.can_hide_unused_inputs(inputs):
        return "only some outputs depend on a tensor that has hooks or a history"
    return None


@contextmanager
def _defer_signals() -> Iterator[None]:
    """A handler that ran during a capture could not use CUDA, nor raise to the caller."""
    handlers = {n: each for n in signal.valid_signals() if callable(each := signal.getsignal(n))}
    pending: list[tuple[Any, Any]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: pending.append((number, frame)))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in pending:
            handlers[number](number, frame)


class ReplayPolicy:
    """Owns the recordings of one model."""

    def __init__(self, report: FusionReport) -> None:
        self._report, self._lock = report, threading.Lock()
        self._signatures: dict[Hashable, _Signature] = {}
        self._histories: dict[str, deque[Hashable]] = defaultdict(
            partial(deque, maxlen=HISTORY_LENGTH)
        )
        self._predictors: dict[str, Predictor] = defaultdict(Predictor)
        self._call_count, self._token_count = 0, float(MAX_TOKEN_COUNT)
        self._max_input_bytes: dict[tuple[str, bool], int] = defaultdict(int)

    def launch_early(self, name: str, args: Sequence[Any]) -> Any:
        """Returns the `early_launch` for `run_graph`. `name` is that of the calling module."""
        if name not in self._predictors or not self._lock.acquire(blocking=False):
            return None
        try:
            return self._predictors[name].launch(args)
        finally:
            self._lock.release()

    def run_graph(
        self, name: str, graph: ReplayableGraph, inputs: Any, args: Any, early_launch: Any
    ) -> Any:
        """`inputs` are the graph's, and `args` the module's positional arguments."""
        run: Callable[[], Any] = partial(graph.function, *inputs)
        if graph.device.is_capturing():
            reason = "the caller is recording a CUDA graph"
        elif has_saved_tensor_hooks() or torch.is_anomaly_enabled():
            reason = "a checkpoint, saved-tensor hook or anomaly detection is active"
        elif not self._lock.acquire(blocking=False):
            reason = "another thread is calling it"
        else:
            try:
                key = self._make_key(graph, inputs)
                signature = self._signatures.get(key) or _Signature()
                selected = self._select_recording(name, key, signature, graph, inputs)
                if isinstance(selected, Recording):
                    self._report.replays[name] = _REPLAYED
                    self._token_count = min(
                        self._token_count + 1 / REPLAYS_PER_TOKEN, MAX_TOKEN_COUNT
                    )
                    outputs = replay_call(selected, inputs, early_launch)
                    self._predictors[name].record_replay(selected, args, inputs)
                    return outputs
                reason, should_observe = selected
                run = partial(self._observe_call, signature, graph, run) if should_observe else run
            finally:
                self._lock.release()
        self._report.replays[name] = ReplayRecord(False, reason)
        return run()

    @staticmethod
    def _make_key(graph: ReplayableGraph, inputs: Sequence[Any]) -> Hashable:
        addresses = tuple(map(Tensor.data_ptr, map(inputs.__getitem__, graph.pinned)))
        layouts = [(inputs[index].shape, inputs[index].stride()) for index in graph.symbolic]
        return graph, addresses, graph.device.get_state_key(), *layouts

    def _observe_call(self, signature: _Signature, graph: ReplayableGraph, run: Any) -> Any:
        if signature.is_host_bound is None:
            outputs, signature.is_host_bound = graph.device.time_call(run)
        else:
            outputs = run()
        _observe_backward(signature, outputs)
        return outputs

    def _select_recording(
        self, name: str, key: Hashable, signature: _Signature, graph: ReplayableGraph, inputs: Any
    ) -> Recording | tuple[str, bool]:
        """Returns a recording, or else the reason and whether to observe the call."""
        self._call_count = signature.last_call = self._call_count + 1
        if self._call_count % MEMORY_CHECK_INTERVAL == 0:
            self._drop_stale_signatures()
            if self._count_bytes() and graph.device.is_memory_short(self._count_bytes()):
                self._release_all()
        history = self._histories[name]
        self._token_count += 1 / CALLS_PER_TOKEN
        if reason := _get_call_rejection_reason(signature, graph, inputs):
            return reason, False
        for recording in signature.recordings:
            if recording.is_available():
                history.append(None)
                return recording
        earlier_count = history.count(key)
        history.append(key)
        # Nothing shows that a larger call than any before fits beside the recordings.
        byte_count = sum(inputs[index].nbytes for index in graph.copied)
        if byte_count > self._max_input_bytes[name, torch.is_grad_enabled()]:
            self._max_input_bytes[name, torch.is_grad_enabled()] = byte_count
            self._release_all()
        if signature.rejection_reason:
            return signature.rejection_reason, False
        if earlier_count < WARMUP_CALL_COUNT - 1:
            is_busy = bool(signature.recordings)
            return "its last backward is pending" if is_busy else "it is warming up", False
        if reason := graph.device.get_recording_obstacle():
            return reason, False
        self._signatures[key] = signature
        if signature.is_host_bound is None or earlier_count < WARMUP_CALL_COUNT:
            return "it is warming up", True
        if not signature.is_host_bound():
            signature.rejection_reason = "it is bound by the GPU, not the host"
        elif signature.grad_strides is None:
            return "no ordinary backward has reached all of its outputs yet", True
        elif self._token_count < 1:
            return "its recordings are discarded too often", False
        elif not self._evict_if_full():
            return f"the model has {MAX_RECORDING_COUNT} recordings in use", False
        elif new_recording := self._record(signature, graph, inputs):
            for index, each in enumerate(history):  # a second one needs its own warm-up
                history[index] = None if each == key else each
            reason = _get_call_rejection_reason(signature, graph, inputs)
            return (reason, False) if reason else new_recording
        return signature.rejection_reason, False

    @_defer_signals()
    def _record(self, signature: _Signature, graph: ReplayableGraph, inputs: Any) -> Any:
        self._token_count -= 1
        # Frees the recordings when the model moves, or a parameter is replaced.
        release = partial(_release_recordings, weakref.ref(signature))
        try:
            if graph.device.is_memory_short(self._count_bytes()):
                raise RecordingError(_MEMORY_IS_SHORT)
            recording = Recording(graph, inputs, signature.grad_strides or {}, release)
            if graph.device.is_memory_short(self._count_bytes() + recording.byte_count):
                raise RecordingError(_MEMORY_IS_SHORT)
        except RuntimeError as error:  # a capture runs no kernel, so it has changed nothing
            logger.debug("a recording failed", exc_info=error)
            is_oom = isinstance(error, torch.OutOfMemoryError)
            signature.rejection_reason = _MEMORY_IS_SHORT if is_oom else str(error).split("\n")[0]
            return None
        signature.recordings.append(recording)
        return recording

    def _count_bytes(self) -> int:
        signatures = self._signatures.values()
        return sum(each.byte_count for signature in signatures for each in signature.recordings)

    def _release_all(self) -> None:
        for signature in self._signatures.values():
            signature.recordings = []

    def _drop_stale_signatures(self) -> None:
        for key, signature in [*self._signatures.items()]:
            if not signature.recordings and self._is_idle(signature):
                del self._signatures[key]

    def _is_idle(self, signature: _Signature) -> bool:
        return self._call_count - signature.last_call >= MIN_IDLE_CALL_COUNT

    def _evict_if_full(self) -> bool:
        """Returns whether there is room for one more recording."""
        owners = [signature for signature in self._signatures.values() if signature.recordings]
        if sum(len(signature.recordings) for signature in owners) < MAX_RECORDING_COUNT:
            return True
        oldest = min(owners, key=lambda signature: signature.last_call)
        if self._is_idle(oldest):
            oldest.recordings = []
        return not oldest.recordings
