"""Relative differences between the tensors of two calls."""

import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
_CHUNK_ELEMENT_COUNT = 2**20  # converted to double precision at a time


def _to_dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def copy_to_host(tensors: Tensors) -> Tensors:
    return {name: _to_dense(tensor).to("cpu", copy=True) for name, tensor in tensors.items()}


def _iterate_chunks(tensor: Tensor, device: torch.device) -> Iterator[Tensor]:
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    for chunk in tensor.reshape(-1).split(_CHUNK_ELEMENT_COUNT) if tensor.numel() else ():
        yield chunk.to(device).to(dtype)


def _get_error_and_scale(actual: Tensor | None, expected: Tensor | None) -> tuple[float, float]:
    """Returns the maximum absolute error and finite expected magnitude. None stands for zeros."""
    actual = torch.zeros_like(cast(Tensor, expected)) if actual is None else _to_dense(actual)
    expected = torch.zeros_like(actual) if expected is None else expected
    if actual.shape != expected.shape:
        return math.inf, 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return (actual.cpu() != expected).sum().item(), expected.numel()
    error = scale = 0.0
    chunks = (_iterate_chunks(tensor, actual.device) for tensor in (actual, expected))
    for a, b in zip(*chunks, strict=True):
        is_equal = (a == b) | (a.isnan() & b.isnan())
        errors = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(is_equal, 0)
        error = max(error, errors.max().item())
        scale = max(scale, b.abs().nan_to_num(0, 0).max().item())
    return error, scale


def _get_relative_error(error: float, scale: float) -> float:
    return error / scale if scale else math.inf if error else 0.0


def compute_output_difference(actual: Tensors, expected: Tensors) -> float | None:
    """Relative to each output's maximum magnitude. For integers, the fraction that differ."""
    if actual.keys() != expected.keys():
        return math.inf
    pairs = (_get_error_and_scale(actual[name], expected[name]) for name in actual)
    return max((_get_relative_error(*pair) for pair in pairs), default=None)


def compute_gradient_difference(actual: Tensors, expected: Tensors) -> float | None:
    """Relative to the maximum over all gradients, since one that a norm cancels is only noise."""
    pairs = [_get_error_and_scale(actual.get(n), expected.get(n)) for n in {*actual, *expected}]
    return _get_relative_error(*map(max, zip(*pairs, strict=True))) if pairs else None
