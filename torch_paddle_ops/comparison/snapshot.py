"""Restores a model's state in place, in the same objects and memory.

A deep copy is no alternative: many models cannot be copied or do not fit in memory twice, and the
hooks and closures of a copy still refer to the original.
"""

import array
import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.core import (
    get_accumulation_hooks,
    get_version,
    has_own_storage,
    is_view,
    set_version,
)
from .attributes import AttributeSnapshot
from .nesting import is_numpy_array, walk


class TensorContents:
    """A host copy of a tensor's values, and the tensor's storage, strides and version."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._data, self._version = tensor, tensor.data, get_version(tensor)
        item_size, start = tensor.element_size(), tensor.storage_offset()
        dimensions = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in dimensions)
        # As bytes, NaN equals itself and an expanded tensor can be written.
        memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        memory.set_(tensor.untyped_storage())
        end = start + span if tensor.numel() else 0
        self._bytes = memory[start * item_size : end * item_size]
        self._saved = self._bytes.to("cpu", copy=True)

    def restore(self) -> None:
        if not torch.equal(self._bytes.cpu(), self._saved):
            self._bytes.copy_(self._saved)
        if self._tensor.device != self._data.device or not self._tensor.is_set_to(self._data):
            self._tensor.data = self._data
        set_version(self._tensor, self._version)  # else a pending backward would raise


class ArrayContents:
    """The values of a writable NumPy array."""

    def __init__(self, values: Any) -> None:
        # A base-class view has no mask, and keeps its shape and flags if the array's are assigned.
        self._view = sys.modules["numpy"].asarray(values).view()
        self._saved = self._view.copy()

    def restore(self) -> None:
        # As bytes, NaN equals itself. An unchanged memory-mapped file is not written.
        if self._view.tobytes() != self._saved.tobytes():
            self._view[...] = self._saved


class GradientState:
    """A leaf's gradient, and its post-accumulation hooks, which may step an optimizer."""

    def __init__(self, leaf: Tensor) -> None:
        self.leaf, self._grad, self._requires_grad = leaf, leaf.grad, leaf.requires_grad
        self._hooks = dict(get_accumulation_hooks(leaf))

    def clear(self) -> None:
        self.leaf.grad = None
        get_accumulation_hooks(self.leaf).clear()

    def restore(self) -> None:
        if not self.leaf.is_leaf:  # as after `self.total += loss`
            self.leaf.detach_()
        if self.leaf.requires_grad != self._requires_grad:
            self.leaf.requires_grad_(self._requires_grad)
        self.leaf.grad = self._grad
        get_accumulation_hooks(self.leaf).update(self._hooks)


class RandomState:
    """The global states of torch, Python and NumPy, and those of the generators among `objects`."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._torch_states: list[tuple[torch.Generator, Tensor]] = []
        self._setters: list[Callable[[], Any]] = [partial(random.setstate, random.getstate())]
        if numpy := sys.modules.get("numpy"):
            self._setters.append(partial(numpy.random.set_state, numpy.random.get_state(False)))
        for rng in torch.default_generator, *torch.cuda.default_generators, *objects:
            if isinstance(rng, torch.Generator):
                self._torch_states.append((rng, rng.get_state()))
            elif isinstance(rng, random.Random) and not isinstance(rng, random.SystemRandom):
                self._setters.append(partial(rng.setstate, rng.getstate()))
            elif numpy and isinstance(rng, numpy.random.RandomState):
                self._setters.append(partial(rng.set_state, rng.get_state(False)))
            elif numpy and isinstance(rng, numpy.random.Generator | numpy.random.BitGenerator):
                bit_generator = getattr(rng, "bit_generator", rng)
                self._setters.append(partial(setattr, bit_generator, "state", bit_generator.state))

    def has_torch_state_changed(self) -> bool:
        return not all(torch.equal(rng.get_state(), state) for rng, state in self._torch_states)

    def restore(self) -> None:
        for rng, state in self._torch_states:
            rng.set_state(state)
        for setter in self._setters:
            setter()


class Snapshot:
    """All state that a call of the model may mutate. Taking a snapshot has no side effects."""

    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self._attributes = AttributeSnapshot(model)
        input_objects = [value for _, value in walk(inputs)]
        objects = self._attributes.objects
        tensors = [value for value in objects if isinstance(value, Tensor)]
        self.devices = {v.device for v in (*tensors, *input_objects) if isinstance(v, Tensor)}
        self.random = RandomState([*objects, *input_objects])
        self._contents: list[TensorContents | ArrayContents] = [
            *(TensorContents(tensor) for tensor in tensors if has_own_storage(tensor)),
            *(ArrayContents(v) for v in objects if is_numpy_array(v) and v.flags.writeable),
        ]
        buffers: list[Any] = [v for v in objects if isinstance(v, bytearray | array.array)]
        self._buffers = [(buffer, buffer[:]) for buffer in buffers]
        self._non_leaves = [tensor for tensor in tensors if not tensor.is_leaf]
        self._constant_views = [t for t in tensors if is_view(t) and not t.requires_grad]
        self._gradients = {id(t): GradientState(t) for t in tensors if t.is_leaf}

    def isolate_graphs(self) -> None:
        """Replaces the tensors whose autograd state cannot be restored, until `restore`."""
        # Backward would free a non-leaf's graph and run its hooks, and an in-place operation would
        # replace its grad_fn. Its copy is a non-leaf too, so that it permits the same operations.
        replacements = {id(t): t.detach().requires_grad_().clone() for t in self._non_leaves}
        # An in-place operation can give a view a grad_fn, which detach_ cannot remove.
        replacements |= {id(view): view.detach() for view in self._constant_views}
        self._attributes.restore(replacements)

    def clear_gradients(self, extra_leaves: Iterable[Tensor] = ()) -> None:
        for leaf in extra_leaves:
            self._gradients.setdefault(id(leaf), GradientState(leaf))
        for gradient in self._gradients.values():
            gradient.clear()

    def restore(self) -> None:
        self._attributes.restore()
        for contents in self._contents:
            contents.restore()
        for buffer, values in self._buffers:
            buffer[:] = values
        for gradient in self._gradients.values():
            gradient.restore()
        self.random.restore()
        torch.clear_autocast_cache()
