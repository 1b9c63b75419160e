"""The private torch names that replay needs. A build without CUDA lacks the `_cuda` ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C

is_graph_retained = _C._autograd._get_current_graph_task_keep_graph
is_full_backward = torch.autograd._is_checkpoint_valid  # False for grad() and for `inputs`
is_profiler_enabled = _C._autograd._profiler_enabled
copy_all: Any = torch._foreach_copy_
multiply_all = torch._foreach_mul
_SETTING_GETTERS = (
    *(_C._get_cudnn_benchmark, _C._get_cudnn_deterministic, _C._get_deterministic_algorithms),
    *(_C._get_deterministic_algorithms_warn_only, _C._get_cublas_allow_fp16_accumulation),
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    *(_C._get_flash_sdp_enabled, _C._get_mem_efficient_sdp_enabled, _C._get_math_sdp_enabled),
    *(_C._get_cudnn_sdp_enabled, _C._get_math_sdp_allow_fp16_bf16_reduction),
)


def get_kernel_settings() -> tuple[Any, ...]:
    precisions = (_C._get_fp32_precision_getter("cuda", op) for op in ("matmul", "conv"))
    return *precisions, *[get_setting() for get_setting in _SETTING_GETTERS]


def is_gradient_needed(node: Any) -> bool:
    """Whether the running backward reaches this node."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf whose gradient torch.autograd.grad requests
        return True


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def get_view_base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


@contextmanager
def suspend_transforms() -> Iterator[None]:
    """Hides the enclosed operations from dispatch modes and from both implementations of vmap."""
    legacy_vmap = _C.DispatchKeySet(_C._parse_dispatch_key("VmapMode"))
    with (
        _disable_current_modes(),
        temporarily_clear_interpreter_stack(),
        _C._ExcludeDispatchKeyGuard(legacy_vmap),
    ):
        yield


def get_raw_stream(index: int) -> int:
    return _C._cuda_getCurrentRawStream(index)


def end_allocate_to_pool(index: int, pool: Any) -> None:
    _C._cuda_endAllocateToPool(index, pool)


@contextmanager
def allocate_to_pool(index: int, pool: Any) -> Iterator[None]:
    """For the current stream, in every thread. The pool is never released."""
    _C._cuda_beginAllocateCurrentStreamToPool(index, pool)
    try:
        yield
    finally:
        end_allocate_to_pool(index, pool)
