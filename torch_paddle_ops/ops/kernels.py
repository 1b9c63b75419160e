"""Defines and calls the internal operators that csrc implements."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from .._compat.core import call_boxed, get_operator_handle

_LIBRARY = torch.library.Library("paddle_ops", "FRAGMENT")
_failure = threading.local()


class KernelPair(NamedTuple):
    """What an autograd Function calls: the native kernels, or a compiler's operators for them."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    can_use_backward: Callable[..., bool]  # takes grad_output and the saved tensors


def _allocate(
    sizes: list[int], strides: list[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor | None:
    """Repeats an allocation that failed in csrc, where PyTorch's exception is lost."""
    try:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
    except Exception as error:
        _failure.error = error
        return None


_LIBRARY.define("allocate(int[] sizes, int[] strides, ScalarType dtype, Device device) -> Tensor?")
_LIBRARY.impl("allocate", _allocate, "CompositeExplicitAutograd")


def register_unsupported_fallbacks(name: str) -> None:
    """Makes an internal operator return False for the tensor kinds and devices that csrc lacks."""
    nested = "NestedTensorCPU", "NestedTensorCUDA"
    for key in "CompositeExplicitAutograd", "Negative", "Conjugate", *nested:
        _LIBRARY.impl(name, lambda *arguments: False, key)


def define_kernel_op(schema: str, *tags: torch.Tag) -> Callable[..., Any]:
    """Defines an internal operator that csrc implements. No compiler or transform sees one."""
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    dispatch = partial(call_boxed, get_operator_handle(getattr(torch.ops.paddle_ops, name).default))

    def call_kernel(*arguments: Any) -> Any:
        try:
            return dispatch(*arguments)
        except RuntimeError as error:
            if "paddle_ops: a tensor could not be allocated" in str(error):
                # A local variable would form a cycle that keeps the caller's tensors alive.
                raise vars(_failure).pop("error") from None
            raise

    return call_kernel
