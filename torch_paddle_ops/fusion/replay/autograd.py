"""Gives a replayed call its autograd node, which chooses one of three ways to run backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat import cuda_graphs
from ..._compat.core import get_direct_apply, get_dispatch_mode_count
from ...ops.fast_path import can_use_backward_kernel
from ...ops.history import SavedValue
from .recording import Call, Recording
from .retained_graph import MODIFIED_MESSAGE


def _recompute_backward(
    call: Call, inputs: dict[int, Tensor], grad_outputs: dict[int, Tensor], indices: list[int]
) -> Sequence[Any]:
    """For create_graph=True: the gradients' history must lead to the caller's tensors."""
    recording, graph = call.recording, call.recording.graph
    storages = zip(graph.pinned, call.storages, strict=True)
    replaced = {i for i, storage in storages if call.tensors[i].untyped_storage() is not storage}
    if (replaced | call.get_modified(graph.pinned)).difference(graph.mutated):
        raise RuntimeError(MODIFIED_MESSAGE)
    operands = call.tensors[: graph.input_count]
    with cuda_graphs.suspend_transforms(), torch.autocast(*recording.autocast):
        for index, x in inputs.items():
            operands[index] = x.view_as(x)  # or the inner backward would run the hooks of x
        for index, values in (recording.input_buffers | recording.snapshots).items():
            operands[index] = SavedValue.apply(operands[index], values)
        random_state = graph.device.get_random_state()
        try:
            graph.device.set_random_state(call.random_state)
            outputs = graph.function(*operands)
        finally:
            graph.device.set_random_state(random_state)
    return torch.autograd.grad(
        [outputs[index] for index in grad_outputs],
        [operands[index] for index in indices],
        [*grad_outputs.values()],
        create_graph=True,
        allow_unused=True,
    )


def _run_unrecorded_backward(ctx: Any, grad_outputs: Sequence[Any]) -> list[Any]:
    recording = ctx.call.recording
    pairs = zip(recording.output_indices, grad_outputs, strict=True)
    gradients = {index: grad for index, grad in pairs if grad is not None}
    edges = zip(recording.input_indices, ctx.next_functions, strict=True)
    indices = [index for index, (node, _) in edges if cuda_graphs.is_gradient_needed(node)]
    if not gradients:
        results: Sequence[Any] = ()
    elif torch.is_grad_enabled():
        inputs = dict(zip(recording.input_indices, ctx.inputs, strict=True))
        results = _recompute_backward(ctx.call, inputs, gradients, indices)
    else:
        results = recording.run_retained_backward(ctx.call, gradients, indices)
    return [*map(dict(zip(indices, results, strict=False)).get, recording.input_indices)]


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, outputs: list[Tensor], *inputs: Tensor) -> Any:
        ctx.call, ctx.inputs, ctx.remaining = call, inputs, set(range(len(outputs)))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        if (call := ctx.call) is None or not call.recording.holds_values_of(call):
            raise RuntimeError(
                "Trying to backward through the graph a second time, after the saved values of a "
                "fused call were freed; specify retain_graph=True in the first backward"
            )
        is_ordinary = all(map(can_use_backward_kernel, grad_outputs)) and not (
            get_dispatch_mode_count() or torch.is_anomaly_enabled()
        )
        if is_ordinary and call.recording.can_replay_backward(call):
            gradients = call.recording.run_backward(grad_outputs)
        else:
            gradients = _run_unrecorded_backward(ctx, grad_outputs)
        if not cuda_graphs.is_graph_retained():
            ctx.remaining -= {index for index, grad in enumerate(grad_outputs) if grad is not None}
            call.is_released = not ctx.remaining
            # After a backward to some inputs, one to the others is valid until the next forward.
            if call.is_released and cuda_graphs.is_full_backward():
                ctx.call = ctx.inputs = None
        return None, None, *gradients


class Alias(torch.autograd.Function):
    """Keeps a tensor's present history, which an in-place operation on it would replace."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


_apply_replay, _apply_alias = get_direct_apply(Replay), get_direct_apply(Alias)


def replay_call(recording: Recording, inputs: Sequence[Any], early_launch: Any) -> list[Any]:
    outputs, call = recording.run_forward(inputs, early_launch)
    if indices := recording.output_indices:
        tensors = map(inputs.__getitem__, recording.input_indices)
        operands = [x if x.is_leaf else _apply_alias(x) for x in tensors]
        results = _apply_replay(call, [outputs[index] for index in indices], *operands)
        for index, result in zip(indices, results, strict=True):
            outputs[index] = result
    return outputs
