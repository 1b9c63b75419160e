"""Checks the values of paired tensors, and plans the copies into the model."""

import torch
from torch import Tensor, nn

from .arrays import are_equal
from .equivalence import find_output_mismatches
from .errors import raise_if_errors
from .mapping import get_memory_key, is_dense
from .pairing import Pairing, Source

Copies = list[tuple[Tensor, Tensor]]  # each target with its new value


def plan_copies(model: nn.Module, pairing: Pairing) -> Copies:
    """Returns copies that cannot fail, or raises."""
    copies, errors = [], []
    for tied in pairing.sources:
        if reasons := [f"{s.key!r} {r}" for group in tied for s in group if (r := _get_error(s))]:
            errors += reasons
            continue
        first, *others = ([_get_copy(source) for source in group] for group in tied)
        copies += first
        errors += [
            f"{tied[0][0].mapping.name!r} and {group[0].mapping.name!r} are one tensor, "
            "but differ in the checkpoint"
            for group, other in zip(tied[1:], others, strict=True)
            if not all(are_equal(a, b) for (_, a), (_, b) in zip(first, other, strict=False))
        ]
    new_values = {get_memory_key(target): value for target, value in copies}
    errors += find_output_mismatches(model, lambda tensor: new_values.get(get_memory_key(tensor)))
    raise_if_errors(errors)
    copies += [(counter, torch.zeros_like(counter, device="cpu")) for counter in pairing.counters]
    # A mapping may hold the model's own tensors, which an earlier copy would overwrite.
    written = {_get_storage_address(target) for target, _ in copies}
    return [(t, v.clone() if _get_storage_address(v) in written else v) for t, v in copies]


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _get_copy(source: Source) -> tuple[Tensor, Tensor]:
    """The target and its new value on the CPU, both in PyTorch's layout."""
    target, value = source.target, source.value.detach().cpu().reshape(source.target.shape)
    return (target.t(), value.t()) if source.mapping.is_transposed else (target, value)


def _get_error(source: Source) -> str:
    value, dtype = source.value, source.target.dtype
    if value.is_meta or not is_dense(value):
        return "is not a dense torch.Tensor with data"
    if _get_dtype_category(value) != _get_dtype_category(source.target):
        return f"is {value.dtype}, but {source.describe_target()} has {dtype}"
    if _has_overflow(value.detach(), dtype):
        return f"has values too large for {source.describe_target()}, which has {dtype}"
    return ""


def _get_dtype_category(tensor: Tensor) -> tuple[bool, ...]:
    return tensor.is_floating_point(), tensor.is_complex(), tensor.dtype == torch.bool


def _has_overflow(value: Tensor, dtype: torch.dtype) -> bool:
    if value.dtype == dtype:
        return False
    if value.is_floating_point() or value.is_complex():
        is_narrower = torch.finfo(dtype).max < torch.finfo(value.dtype).max
        return is_narrower and not torch.equal(value.to(dtype).isinf(), value.isinf())
    # torch cannot compare uint32 or uint64 with other integers.
    return not torch.equal(value.to(dtype).double(), value.double())
