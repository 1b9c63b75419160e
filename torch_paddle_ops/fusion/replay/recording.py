"""One recording: a forward and a backward CUDA graph, with the buffers that they read and write.

The autograd graph that the capture built is retained. Its saved tensors lie in the recording's
memory, and hold the values of the latest replay. So it can run a backward that was not recorded.
"""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import increment_version, saved_tensors_hooks

from ..._compat.core import get_storage_id, get_version
from ..._compat.cuda_graphs import copy_all, has_gradient_hooks, multiply_all
from ...ops.inplace_checks import has_internal_overlap
from .eligibility import RecordingError, ReplayableGraph
from .retained_graph import SavedTensors, find_reachable_leaves
from .weight_casts import CastWeights

MAX_SPAN_RATIO = 4  # of the memory that a tensor's strides cover, to its element count


def can_copy_layout(x: Tensor) -> bool:
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.numel() == 0 or (span <= MAX_SPAN_RATIO * x.numel() and not has_internal_overlap(x))


def _allocate_like(x: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    return torch.empty_strided(x.shape, strides or x.stride(), dtype=x.dtype, device=x.device)


def _get_grad_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def _group_by_dtype(tensors: dict[int, Tensor]) -> list[dict[int, Tensor]]:
    """A multi-tensor launch takes one dtype."""
    items = sorted(tensors.items(), key=lambda item: str(item[1].dtype))
    return [dict(group) for _, group in groupby(items, lambda item: item[1].dtype)]


class Call:
    """A replayed forward. Its recording serves no other call until it is released or destroyed."""

    def __init__(self, recording: "Recording", tensors: list[Any], random_state: Tensor) -> None:
        self.recording, self.random_state, self.is_released = recording, random_state, False
        self.tensors = tensors  # its inputs, and then its outputs
        self.versions = [get_version(x) if isinstance(x, Tensor) else None for x in tensors]
        self.storages = recording.get_storages()  # which assigning to `data` would free

    def get_modified(self, indices: Iterable[int]) -> set[int]:
        return {i for i in indices if get_version(self.tensors[i]) != self.versions[i]}


class Recording:
    def __init__(
        self, graph: ReplayableGraph, inputs: Any, grad_strides: dict[int, Any], on_free: Any
    ) -> None:
        """`grad_strides` has a key for each differentiable output, with its gradient's strides.

        `on_free` is called when the memory of a parameter or buffer is freed.
        """
        if not all(can_copy_layout(inputs[index]) for index in graph.copied):
            raise RecordingError("an argument is expanded, or a small part of a larger tensor")
        self.graph, self.output_indices = graph, sorted(grad_strides)
        self.state_key, self._grad_modes = graph.device.get_state_key(), _get_grad_modes()
        kind = graph.device.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self.input_buffers = {index: _allocate_like(inputs[index]) for index in graph.copied}
        # For a recomputation, which must start from the values that forward started from.
        self.snapshots = {i: _allocate_like(inputs[i]) for i in graph.mutated if grad_strides}
        # Aliases with their own history and version counters.
        operands = {index: inputs[index] for index in graph.pinned} | self.input_buffers
        self._aliases = {
            index: nn.Parameter(x.data) if grad_strides and inputs[index].requires_grad else x.data
            for index, x in operands.items()
        }
        self.mutated_storages = {get_storage_id(inputs[index]) for index in graph.mutated}
        self._saved = SavedTensors(self._aliases, graph.pinned)
        self._partial_indices: list[int] = []  # the inputs that some output does not depend on
        with graph.device.record_graphs(bool(grad_strides)) as capture:
            reserved_bytes = graph.device.get_reserved_bytes()
            self._replay_forward, self._outputs = capture(lambda: self._run_forward(inputs))
            self._check_outputs()
            if grad_strides:
                self._record_backward(capture, grad_strides)
            self.byte_count = graph.device.get_reserved_bytes() - reserved_bytes
        self._saved.add_outputs(self._outputs, len(inputs))
        self._saved.bind_call(None)
        storages = [inputs[index].untyped_storage() for index in graph.pinned]
        self._storage_references = [weakref.ref(storage, on_free) for storage in storages]
        self._addresses = [*map(UntypedStorage.data_ptr, storages)]
        self._last_call: Callable[[], Call | None] = lambda: None
        self._launch_token: object = None
        # It affects only its own memory. The first replay shows whether it draws random numbers.
        self.is_pure = graph.accepts_any_values and not (graph.mutated or grad_strides)

    def _run_forward(self, inputs: Sequence[Any]) -> Any:
        operands: list[Any] = [*map(self._aliases.get, range(len(inputs)), inputs)]
        for group in _group_by_dtype(self.snapshots):
            copy_all([*group.values()], [operands[index].detach() for index in group])
        for index in self.graph.copied:
            if not inputs[index].is_leaf:  # autocast would cache the cast of a leaf
                operands[index] = operands[index].view_as(operands[index])
        if indices := self.graph.cast:
            weights = CastWeights.apply(*map(operands.__getitem__, indices))
            for index, weight in zip(indices, weights, strict=True):
                operands[index] = weight
        with saved_tensors_hooks(self._saved.pack, self._saved.unpack):
            return self.graph.function(*operands)

    def _check_outputs(self) -> None:
        outputs = [out for out in self._outputs if isinstance(out, Tensor)]
        storages = {*map(get_storage_id, outputs)} - {*map(get_storage_id, self._aliases.values())}
        if len(storages) < len(outputs):
            raise RecordingError("an output shares its memory with an input or another output")
        if not all(map(can_copy_layout, outputs)):
            raise RecordingError("an output is expanded, or a small part of a larger tensor")

    def _record_backward(self, capture: Callable[..., Any], grad_strides: dict[int, Any]) -> None:
        outputs = [self._outputs[index] for index in self.output_indices]
        common_leaves = set.intersection(*find_reachable_leaves(outputs))
        leaves = {index: alias for index, alias in self._aliases.items() if alias.requires_grad}
        strides = map(grad_strides.get, self.output_indices)
        self._grad_buffers = [*map(_allocate_like, outputs, strides)]

        def run_backward() -> Any:
            with torch.autocast(self.graph.device.device.type, enabled=False):
                return torch.autograd.grad(
                    outputs, [*leaves.values()], self._grad_buffers, True, allow_unused=True
                )

        self._replay_backward, results = capture(run_backward)
        gradients = {i: grad for i, grad in zip(leaves, results, strict=True) if grad is not None}
        if not gradients or any(grad.layout is not torch.strided for grad in gradients.values()):
            raise RecordingError("it has no gradient, or a sparse one")
        groups = _group_by_dtype(gradients)
        self._gradient_groups = [[*group.values()] for group in groups]
        self.input_indices = [index for group in groups for index in group]
        self._partial_indices = [i for i in gradients if id(leaves[i]) not in common_leaves]

    def get_storages(self) -> list[Any]:
        return [reference() for reference in self._storage_references]

    def is_available(self) -> bool:
        return (call := self._last_call()) is None or call.is_released

    def holds_values_of(self, call: Call) -> bool:
        return self._last_call() is call

    def can_hide_unused_inputs(self, inputs: Sequence[Any]) -> bool:
        """If an output gets no gradient, the call's one autograd node still runs the nodes of the
        inputs that only that output depends on. Only a leaf without hooks does not show that.
        """
        tensors = map(inputs.__getitem__, self._partial_indices)
        return all(x.is_leaf and not has_gradient_hooks(x) for x in tensors)

    def _launch_forward(self, arguments: list[Any]) -> None:
        self._launch_token, self._last_call = None, lambda: None
        for buffer, argument in zip(self.input_buffers.values(), arguments, strict=True):
            buffer.copy_(argument.detach())
        self._replay_forward()

    def launch_early(self, arguments: list[Any]) -> Any:
        """Takes unchecked copied inputs. Returns a token for `run_forward`, or None."""
        storages = self.get_storages()
        for buffer, x in zip(self.input_buffers.values(), arguments, strict=True):
            if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested:
                return None
            if (x.shape, x.dtype, x.device) != (buffer.shape, buffer.dtype, buffer.device):
                return None
        if self._grad_modes != _get_grad_modes() or None in storages:
            return None
        if not self._has_same_context(storages):
            return None
        self._launch_forward(arguments)
        self._launch_token = object()
        return self._launch_token, arguments

    def _has_same_context(self, storages: list[Any]) -> bool:
        """FSDP resizes a parameter's storage, which may move it."""
        device = self.graph.device
        is_same_state = device.get_state_key() == self.state_key and not device.is_capturing()
        return is_same_state and [*map(UntypedStorage.data_ptr, storages)] == self._addresses

    def run_forward(self, inputs: Sequence[Any], early_launch: Any) -> tuple[list[Any], Any]:
        """Returns new tensors without history, and a Call if there can be a backward."""
        arguments, device = [inputs[index] for index in self.graph.copied], self.graph.device
        token, early_arguments = early_launch or (object(), ())
        is_same = all(map(operator.is_, arguments, early_arguments))
        if token is not self._launch_token or not is_same:
            random_state = device.get_random_state()
            self._launch_forward(arguments)
            self.is_pure = self.is_pure and random_state.equal(device.get_random_state())
        if self.graph.versioned:
            increment_version([inputs[index] for index in self.graph.versioned])
        outputs = [
            _allocate_like(out).copy_(out.detach()) if isinstance(out, Tensor) else out
            for out in self._outputs
        ]
        if not self.output_indices:
            return outputs, None
        # With its history, an argument that the caller updates in place would form a cycle.
        tensors = [*inputs, *(out.detach() if isinstance(out, Tensor) else out for out in outputs)]
        for index in self.graph.copied:
            tensors[index] = tensors[index].detach()
        self._last_call = weakref.ref(call := Call(self, tensors, random_state))
        return outputs, call

    def can_replay_backward(self, call: Call) -> bool:
        is_modified = call.get_modified(self._saved.indices.values())
        return not is_modified and self._has_same_context(call.storages)

    def run_backward(self, grad_outputs: Sequence[Tensor]) -> list[Tensor]:
        for buffer, grad_output in zip(self._grad_buffers, grad_outputs, strict=True):
            buffer.copy_(grad_output)
        self._replay_backward()
        # The product allocates the copies in C++, and fills them in a few launches.
        return [each for group in self._gradient_groups for each in multiply_all(group, 1)]

    def run_retained_backward(
        self, call: Call, grad_outputs: dict[int, Tensor], indices: list[int]
    ) -> Sequence[Any]:
        """Takes gradients by output index, and returns those of the inputs at `indices`."""
        try:
            self._saved.bind_call(call)
            with self.graph.device.use_capture_stream():  # on which the retained nodes run
                return torch.autograd.grad(
                    [self._outputs[index] for index in grad_outputs],
                    [self._aliases[index] for index in indices],
                    [*grad_outputs.values()],
                    retain_graph=True,
                    allow_unused=True,
                )
        finally:
            self._saved.bind_call(None)
