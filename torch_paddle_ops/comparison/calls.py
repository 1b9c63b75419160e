"""One measured call of a model, on copies of its inputs."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.core import get_next_sequence_number, get_sequence_number, has_own_storage
from ..ops.fast_path import make_base_alias
from .differences import Tensors
from .nesting import copy_with_tensors, find_tensors
from .snapshot import Snapshot
from .timing import measure_seconds

Forward = Callable[..., Any]


class NoGradientError(Exception):
    """No output requires a gradient, so there is no training step to measure."""


class CallResult(NamedTuple):
    seconds: float
    peak_bytes: int  # allocated on the GPUs, above the level before the call
    outputs: Tensors
    gradients: Tensors


def get_graph_pool_bytes(gpus: Collection[torch.device]) -> Counter[Any]:
    """Returns the size of each CUDA graph's private pool. Replays use it without allocating."""
    sizes: Counter[Any] = Counter()
    if gpus and torch.cuda.get_allocator_backend() == "native":
        for segment in torch.cuda.memory_snapshot():
            if any(pool_id := segment["segment_pool_id"]):  # the default pool is (0, 0)
                sizes[pool_id] += segment["total_size"]
    return sizes


def _iterate_nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(out).node for out in outputs]
    visited = {None, *pending}
    while pending:
        node = pending.pop()
        yield node
        next_nodes = {next_node for next_node, _ in node.next_functions} - visited
        visited |= next_nodes
        pending += next_nodes


class ModelCaller:
    def __init__(self, model: nn.Module, inputs: Any, snapshot: Snapshot) -> None:
        self._inputs, self._snapshot = inputs, snapshot
        self._parameters = dict(model.named_parameters())
        self._grad_outputs: Tensors = {}
        self._first_sequence_number, self._retain_graph = get_next_sequence_number(), False
        self.devices = {device for device in snapshot.devices if device.type != "meta"}
        self.gpus = [device for device in self.devices if device.type == "cuda"]

    def disable_autocast(self) -> ExitStack:
        stack = ExitStack()
        for device_type in {"cpu", *(device.type for device in self.devices)}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        return stack

    def _copy_inputs(self) -> tuple[Any, Tensors]:
        """Returns copies that the model may mutate, and the leaves that receive their gradients."""
        leaves, copies = {}, {}
        for name, tensor in find_tensors(self._inputs, "inputs").items():
            if id(tensor) not in copies:
                leaves[name] = tensor.detach().requires_grad_(tensor.requires_grad)
                copies[id(tensor)] = leaves[name].clone()
        return copy_with_tensors(self._inputs, copies), leaves

    def _get_grad_output(self, name: str, out: Tensor) -> Tensor:
        """Random, since a norm cancels a constant one, and scaled to fit float16's range."""
        if name not in self._grad_outputs or self._grad_outputs[name].shape != out.shape:
            generator = torch.Generator(out.device).manual_seed(0)
            values = torch.randn(out.shape, generator=generator, device=out.device)
            # In training a subclass's gradient is a base tensor, which the backward kernels need.
            out = make_base_alias(out) if has_own_storage(out) else out
            self._grad_outputs[name] = torch.empty_like(out).copy_(values / out.numel() ** 0.25)
        return self._grad_outputs[name]

    def _protect_graph(self, outputs: Tensors, input_leaves: Tensors) -> None:
        """The model may use tensors that it does not hold, such as those of a closure."""
        nodes = list(_iterate_nodes(out for out in outputs.values() if out.requires_grad))
        input_ids = set(map(id, input_leaves.values()))
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        self._snapshot.clear_gradients(leaf for leaf in leaves if id(leaf) not in input_ids)
        # Backward must not free a node that was created before compare, or by another thread.
        created = range(self._first_sequence_number, get_next_sequence_number())
        numbers = (get_sequence_number(node) for node in nodes if not hasattr(node, "variable"))
        self._retain_graph |= any(number not in created for number in numbers)

    def _run_backward(self, outputs: Tensors) -> None:
        roots = {name: out for name, out in outputs.items() if out.requires_grad}
        if not roots:
            raise NoGradientError("no output needs a gradient")
        with self.disable_autocast():
            grad_outputs = [self._get_grad_output(name, out) for name, out in roots.items()]
            torch.autograd.backward(list(roots.values()), grad_outputs, self._retain_graph)

    def __call__(self, forward: Forward, is_training: bool, is_first: bool = False) -> CallResult:
        outputs: Tensors = {}

        def run_call() -> None:
            outputs.update(find_tensors(forward(*args, **kwargs), "output"))
            if is_training and is_first:
                self._protect_graph(outputs, leaves)
            if is_training:
                self._run_backward(outputs)

        self._snapshot.clear_gradients()
        self._snapshot.random.restore()
        torch.clear_autocast_cache()  # else only the first call would cast the weights
        with torch.set_grad_enabled(is_training):
            (args, kwargs), leaves = self._copy_inputs()
            for gpu in self.gpus:
                torch.cuda.reset_peak_memory_stats(gpu)
            initial_bytes = sum(map(torch.cuda.memory_allocated, self.gpus))
            seconds = measure_seconds(run_call, self.devices)
        peak_bytes = sum(map(torch.cuda.max_memory_allocated, self.gpus)) - initial_bytes
        leaves |= self._parameters
        gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        return CallResult(seconds, peak_bytes, outputs, gradients)
