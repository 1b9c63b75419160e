"""The private torch names with which `fuse` intercepts a module's call."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn import Module
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._device import DeviceContext

from .core import (
    get_dispatch_mode_count,
    has_global_hooks,
    is_function_mode_active,
    is_jit_tracing,
    is_transform_active,
)

_C: Any = torch._C

MODULE_CALL: CodeType = Module._wrapped_call_impl.__code__
# Without hooks, both only call `forward`.
MODULE_CALL_METHODS = Module._wrapped_call_impl, Module._call_impl
HOOK_TABLES = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
BUFFER_REGISTRATION_HOOKS = torch.nn.modules.module._global_buffer_registration_hooks
get_compiler_callback: Callable[[], Any] = _C._dynamo.eval_frame.get_eval_frame_callback
suspend_top_mode = _pop_mode_temporarily
is_cudnn_deterministic: Callable[[], bool] = _C._get_cudnn_deterministic
is_cudnn_enabled: Callable[[], bool] = _C._get_cudnn_enabled
get_saved_tensor_hooks: Callable[[bool], Any] = _C._autograd._top_saved_tensors_default_hooks


def skip_frame_compilation(function: Callable[..., Any]) -> None:
    """torch.compile still follows the function, but starts no graph with it."""
    frames = _C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def call_unfused(module: Module, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def is_mode_or_tracer_active() -> bool:
    """Whether a mode, transform or tracer is active."""
    return (
        is_function_mode_active()
        or get_dispatch_mode_count() > 0
        or is_transform_active()
        or forward_ad._current_level >= 0
        or is_fx_symbolic_tracing()
    )


def is_default_device_only_mode() -> bool:
    return [type(mode) for mode in _get_current_function_mode_stack()] == [DeviceContext]


def needs_module_call_impl(module: Module) -> bool:
    """Whether calling the module takes more than `call_with_hooks` does."""
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or module._forward_hooks_always_called
        or has_global_hooks()
        or is_jit_tracing()
    )


def call_with_hooks(module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Runs forward(module, args, kwargs) between the module's forward hooks."""
    for key, hook in tuple(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = forward(module, args, kwargs)
    for key, hook in tuple(module._forward_hooks.items()):
        inputs = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if (changed := hook(module, *inputs, result)) is not None:
            result = changed
    return result


def wraps_compiled_code(module: Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules


def get_checkpoint_frame(pack_hook: Any) -> tuple[object, bool]:
    """The non-reentrant checkpoint that owns a saved-tensor hook, and whether it recomputes."""
    hook = inspect.unwrap(pack_hook)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))
    if "frame" in cells:
        return cells["frame"].cell_contents, False
    return cells["target_frame_ref"].cell_contents(), True
