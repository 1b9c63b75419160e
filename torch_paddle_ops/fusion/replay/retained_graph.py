"""The autograd graph that a recording retains: its saved tensors and its structure."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.core import get_storage_id
from ..._compat.cuda_graphs import get_view_base
from .eligibility import RecordingError

MODIFIED_MESSAGE = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: an input, parameter or output of a fused call that was replayed as a CUDA graph"
)


def find_reachable_leaves(outputs: list[Tensor]) -> list[set[int]]:
    """For each output, the ids of the leaves that it depends on."""
    edges, results = {(out.grad_fn, out.output_nr) for out in outputs}, []
    for out in outputs:
        stack: list[Any] = [out.grad_fn]
        visited = set(stack)
        while stack:
            for node, index in stack.pop().next_functions:
                if (node, index) in edges:  # whose gradient would lack this path
                    raise RecordingError("an output is computed from another output")
                if node is not None and node not in visited:
                    visited.add(node)
                    stack.append(node)
        results.append({id(node.variable) for node in visited if hasattr(node, "variable")})
    return results


class _SavedTensor(NamedTuple):
    key: int  # the id of the input that it views, or else of its storage
    tensor: Tensor  # empty for a view of a parameter or buffer, which the recording must not own
    view: tuple[Any, ...]  # then its storage's position in Call.storages, its offset and its layout


class SavedTensors:
    """The retained graph refers to this object, which must therefore not refer to the recording."""

    def __init__(self, aliases: dict[int, Tensor], pinned: list[int]) -> None:
        self.indices: dict[int, int] = {}  # into Call.tensors, by the key of a saved tensor
        self._pinned = {index: aliases[index] for index in pinned}
        self._positions = {get_storage_id(x): i for i, x in enumerate(self._pinned.values())}
        self._candidates = {get(x): i for i, x in aliases.items() for get in (get_storage_id, id)}
        self._keys: set[int] = set()
        self._storages = [x.untyped_storage() for x in self._pinned.values()]
        self._modified: set[int] = set()

    def pack(self, x: Tensor) -> _SavedTensor:
        base_id, storage_id = id(get_view_base(x)), get_storage_id(x)
        self._keys.add(key := base_id if base_id in self._candidates else storage_id)
        if storage_id not in self._positions:
            return _SavedTensor(key, x.detach(), ())
        if x.is_neg() or x.is_conj():
            raise RecordingError("it saves a lazy conjugate or negation of a parameter")
        view = self._positions[storage_id], x.storage_offset(), x.shape, x.stride()
        return _SavedTensor(key, torch.empty(0, dtype=x.dtype, device=x.device), view)

    def unpack(self, saved: _SavedTensor) -> Tensor:
        if self.indices.get(saved.key) in self._modified:
            raise RuntimeError(MODIFIED_MESSAGE)
        if not saved.view:
            return saved.tensor
        position, *layout = saved.view
        return saved.tensor.new_empty(0).set_(self._storages[position], *layout)

    def add_outputs(self, outputs: Sequence[Any], first_index: int) -> None:
        for index, out in enumerate(outputs, first_index):
            if isinstance(out, Tensor):
                self._candidates[get_storage_id(out)] = index
        self.indices = {key: index for key, index in self._candidates.items() if key in self._keys}

    def bind_call(self, call: Any) -> None:
        """Lets the graph read a call's parameters. With None, it lets go of their memory."""
        self._storages = call.storages if call else []
        self._modified = call.get_modified(self.indices.values()) if call else set()
        for index, alias in self._pinned.items():
            alias.data = call.tensors[index].data if call else alias.new_empty(0)
