"""The private torch names that `import torch_paddle_ops` needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules import module as _modules

_C: Any = torch._C

is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
broadcasting_prelu: Callable[..., Tensor] = torch.ops.aten._prelu_kernel.default
call_boxed: Callable[..., Any] = _C._dispatch_call_boxed
is_function_mode_active: Callable[[], bool] = _C._is_torch_function_mode_enabled
is_legacy_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor
is_transform_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = _C._is_tracing
get_dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
preserve_versions = torch.autograd._unsafe_preserve_version_counter

_GRAPH_MODES = [getattr(_C._TorchDispatchModeKey, key) for key in ("FAKE", "PROXY", "FUNCTIONAL")]

# The tables in a Module's __dict__.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
# What torch.compile and the checkpoint wrapper call the module that they wrap.
WRAPPED_CHILDREN = "_orig_mod", "_checkpoint_wrapped_module"
DATA_PARALLEL = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
# Autograd, vmap and torch.jit.trace would otherwise treat an op as opaque.
DECOMPOSING_KEYS = ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode", "Tracer")


# Whether torch.func, forward mode or a tracer must see every operation. It is source text, which
# each dispatcher inlines.
IS_TRANSFORMED = (
    "is_transform_active() or forward_ad._current_level >= 0 or is_jit_tracing()"
    " or (get_dispatch_mode_count() and is_graph_mode_active())"
)


def is_graph_mode_active() -> bool:
    return any(_C._get_dispatch_mode(key) is not None for key in _GRAPH_MODES)


def may_differentiate_twice() -> bool:
    """A compiled or exported graph has no second derivative, unless a transform is part of it."""
    transformed = is_transform_active() or forward_ad._current_level >= 0
    return transformed or not (is_jit_tracing() or is_graph_mode_active())


def is_compile_tracing() -> bool:
    """Whether torch.compile is running in this thread, at any stage."""
    return torch._guards.CompileContext.try_get() is not None


def extend_compile_cache_key(name: str, value: str) -> None:
    from torch._inductor import config  # slow to import

    # torch caches the settings that it hashes, and only an assignment invalidates that cache.
    entries = config.unsafe_marked_cacheable_functions
    config.unsafe_marked_cacheable_functions = entries | {name: value}


def is_compiled_with_gradients(x: Tensor) -> bool:
    """Whether torch.compile is tracing a base tensor or a DTensor, and may differentiate it."""
    return (
        is_compile_tracing()
        and type(_unwrap_tensor(x)) is FunctionalTensor
        and (is_transform_active() or (x.requires_grad and torch.is_grad_enabled()))
    )


def guard_or_false(condition: Any) -> bool:
    """A condition on sizes; False if it depends on data, which is unknown while tracing."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental import symbolic_shapes  # slow to import

    return symbolic_shapes.guard_or_false(condition)


def get_shape(tensor: Tensor) -> torch.Size:
    """The shape, hidden from torch.jit.trace, so that checking it raises no TracerWarning."""
    if not torch.jit.is_tracing():
        return tensor.shape
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        return tensor.shape
    finally:
        _C._set_tracing_state(state)


def get_operator_handle(overload: Any) -> Any:
    """For call_boxed, which enters the dispatcher without looking for __torch_function__."""
    return overload._handle


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Function.apply without its Python wrapper, which only serves torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def get_unwritable_reason(x: Tensor, needs_grad: bool) -> str | None:
    """Why autograd would reject a write to x. It would raise only after the write."""
    if x.is_inference():
        return (
            None
            if torch.is_inference_mode_enabled()
            else "an inference tensor outside inference mode"
        )
    if not needs_grad:
        return None
    base = x._base
    if base is not None and _C._autograd._get_creation_meta(x) != _C._autograd.CreationMeta.DEFAULT:
        return "a view from split, unbind, no_grad or a custom Function"
    if x.requires_grad and (x.is_leaf or (base is not None and base.is_leaf)):
        return "a leaf Variable that requires grad, or a view of one"
    return None


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def get_member(module: Module, table: str, name: str) -> Any:
    """getattr(module, name), without the failed lookup that takes a tenth of a small call."""
    members = module.__dict__[table]
    return members[name] if name in members else getattr(module, name)


# What fuse and NormPReLU need to know about modules and their calls.

# Module.__call__ goes to this attribute if it is set. Pickles and copies leave it out.
CALL_SLOT = "_compiled_call_impl"


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def is_call_only_forward(module: Module) -> bool:
    """Whether calling the module runs its class's `forward`, and no hook or wrapper."""
    return not (has_hooks(module) or has_global_hooks() or "forward" in module.__dict__)


def get_children(module: Module) -> dict[str, Any]:
    """Unlike named_children, with the children that appear twice."""
    return module._modules


def get_storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _unwrap_tensor(tensor: Tensor) -> Tensor:
    """The tensor inside a DTensor or a transform's wrapper."""
    return torch.func.debug_unwrap(getattr(tensor, "_local_tensor", tensor))


def get_storage_owner(tensor: Tensor) -> Tensor:
    """A tensor whose storage shows this one's aliases, while compiling too."""
    tensor = _unwrap_tensor(tensor)
    return tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor


def was_mutated(tensor: Tensor) -> bool:
    return tensor._version > 0


def mutates_arguments(target: Any) -> bool:
    """Whether this is an operator whose schema says so."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(mutates_arguments(getattr(target, name)) for name in target.overloads())
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def get_mutated_argument_indices(name: str) -> set[int] | None:
    """Of ATen's operator with this name, except `out`. None if there is no such operator."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    indices = {
        index
        for schema in schemas
        for index, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write and not argument.kwarg_only
    }
    return indices if schemas else None


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def get_operator_namespace(target: Any) -> str:
    return getattr(target, "overloadpacket", target)._qualified_op_name.partition("::")[0]


def prefers_channels_last(tensor: Tensor) -> bool:
    return torch._prims_common.suggest_memory_format(tensor) != torch.contiguous_format


NATIVE_LAYERS: Any = _C._nn  # a trace shows some of torch.nn.functional as these


def hide_view(view: Tensor) -> Tensor:
    """For a view of a tensor that nothing else uses: autograd then mutates it at no extra cost."""
    return torch.ops.aten._unsafe_view(view, view.shape)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


# What compare needs, to restore a model.


def unwrap_model(model: Module) -> Module:
    """The model inside the wrappers of torch.compile, DDP and DataParallel."""
    if isinstance(model, DATA_PARALLEL):
        return unwrap_model(model.module)
    return (
        unwrap_model(get_children(model)["_orig_mod"]) if "_orig_mod" in model._modules else model
    )


def has_own_storage(tensor: Tensor) -> bool:
    """Whether its storage and strides say where all of its values are."""
    is_wrapper = torch._C._dispatch_keys(tensor).has(_C.DispatchKey.Python)
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout is torch.strided and not (is_wrapper or is_special)


def get_version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int | None) -> None:
    if version is not None:
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def get_accumulation_hooks(leaf: Tensor) -> dict[Any, Any]:
    hooks = leaf._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


def get_sequence_number(node: torch.autograd.graph.Node) -> int:
    """Each thread numbers the autograd nodes that it creates consecutively."""
    return node._sequence_nr()


def get_next_sequence_number() -> int:
    return _C._autograd._get_sequence_nr()
