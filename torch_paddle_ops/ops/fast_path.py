"""The one check of whether a call can use the kernels, and the dispatchers that inline it.

The kernels take base tensors, used eagerly, on one supported device. Like a dataclass's `__init__`,
a dispatcher is generated for its signature: a loop over `*arguments` costs more than the checks.
"""

import inspect
import linecache
from collections.abc import Callable
from inspect import Parameter
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from .._compat import core
from .._libraries import is_cuda_ready
from .operands import FLOATS, NUMBERS

Function = Callable[..., Any]
BASE_TENSOR_TYPES = frozenset((Tensor, torch.nn.Parameter))

_TEMPLATE = """\
def dispatch({parameters}):
    if not is_dynamo_compiling() and type({x}) in BASE_TENSOR_TYPES and not (
        {unless}{x}.layout is not STRIDED or {x}.is_nested or {transformed}
    ):
        gpu = None if {x}.is_cpu else {x}.get_device()
        if {others}(gpu is None or ({x}.is_cuda and is_cuda_ready(gpu))):
            return {fast_path}
    return {fallback}
"""
_SAME_DEVICE = (
    "(type({0}) in BASE_TENSOR_TYPES and ({0}.is_cpu if gpu is None else {0}.get_device() == gpu))"
)
# The check of each parameter after the first, by its annotation. Any other kind has none.
_CHECKS: dict[Any, str] = {
    Tensor: _SAME_DEVICE,
    Tensor | None: f"({{0}} is None or {_SAME_DEVICE})",
    Tensor | float: f"({_SAME_DEVICE} or type({{0}}) in NUMBERS)",
}
_GLOBALS = {
    **{name: value for name, value in vars(core).items() if not name.startswith("_")},
    "NUMBERS": NUMBERS,
    "BASE_TENSOR_TYPES": BASE_TENSOR_TYPES,
    "STRIDED": torch.strided,
    "is_cuda_ready": is_cuda_ready,
    "is_dynamo_compiling": is_dynamo_compiling,
    "is_grad_enabled": is_grad_enabled,
}


def has_kernels(x: Tensor) -> bool:
    """For its dtype and device. `x` may be a fake tensor."""
    return x.dtype in FLOATS and (x.is_cpu or (x.is_cuda and is_cuda_ready(x.get_device())))


def call_with_history(tensor: Tensor, function: Function, *arguments: Any) -> Any:
    """For a function that returns a view of `tensor`, which no_grad would cut from its history."""
    if is_grad_enabled() or not tensor.requires_grad:
        return function(*arguments)
    with torch.enable_grad():
        return function(*arguments)


def make_base_alias(tensor: Tensor) -> Tensor:
    """A base tensor with the memory, version counter and history of a subclass's instance."""
    return call_with_history(tensor, Tensor.as_subclass, tensor, Tensor)


def _is_transparent_subclass(value: Any) -> bool:
    """Whether PyTorch's operations would treat it as a base tensor here."""
    is_subclass = isinstance(value, Tensor) and type(value) not in BASE_TENSOR_TYPES
    return is_subclass and not has_torch_function_unary(value) and core.has_own_storage(value)


def _retry_on_base_tensors(dispatch: Function, otherwise: Function, *arguments: Any) -> Any:
    """A subclass's `__torch_function__` has seen the operator already, and converts its result."""
    subclasses = {id(each): each for each in arguments if _is_transparent_subclass(each)}
    if not subclasses:
        return otherwise(*arguments)
    aliases = {key: make_base_alias(tensor) for key, tensor in subclasses.items()}
    return dispatch(*(aliases.get(id(each), each) for each in arguments))


def get_parameters(function: Function) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def _generate_dispatcher(
    parameters: list[Parameter], fast_path: str, fallback: str, unless: str = "", **names: Function
) -> Function:
    first, *later = parameters
    checks = (_CHECKS[p.annotation].format(p.name) for p in later if p.annotation in _CHECKS)
    source = _TEMPLATE.format(
        parameters=", ".join(str(p.replace(annotation=p.empty)) for p in parameters),
        x=first.name,
        unless=unless and f"{unless} or ",
        others="".join(f"{check} and " for check in checks),
        transformed=core.IS_TRANSFORMED,
        fast_path=fast_path,
        fallback=fallback,
    )
    filename, scope = f"{__file__} <dispatcher {crc32(source.encode()):x}>", _GLOBALS | names
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename  # tracebacks
    exec(compile(source, filename, "exec"), scope)
    return scope["dispatch"]  # type: ignore[return-value]


def make_dispatcher(
    kernels: Function, otherwise: Function, ignores_modes: bool = False
) -> Function:
    """A function with the signature of `kernels`, which calls it if possible, or `otherwise`.

    The first parameter is a tensor, and the annotations mark the others: `Tensor`, `Tensor | None`
    or `Tensor | float`. A torch function mode must see each call, and so means `otherwise`, except
    in an operator's body, which sets `ignores_modes`. There the kernels also take a subclass that
    has no `__torch_dispatch__`.
    """
    parameters = get_parameters(kernels)
    arguments = ", ".join(p.name for p in parameters)
    fallback = f"otherwise({arguments})"
    if ignores_modes:
        fallback += f" if {core.IS_TRANSFORMED} else retry(dispatch, otherwise, {arguments})"
    return _generate_dispatcher(
        parameters,
        f"kernels({arguments})",
        fallback,
        "" if ignores_modes else "is_function_mode_active()",
        kernels=kernels,
        otherwise=otherwise,
        retry=_retry_on_base_tensors,
    )


_TENSORS = [Parameter("x", Parameter.POSITIONAL_OR_KEYWORD)] + [
    Parameter(f"t{k}", Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=Tensor | None)
    for k in range(8)
]
# Both take a tensor and up to eight more, which may be None.
can_use_kernel = _generate_dispatcher(_TENSORS, "True", "False")
# For a backward kernel, whose result is not differentiable. The first tensor is grad_output.
can_use_backward_kernel = _generate_dispatcher(
    _TENSORS, "not is_legacy_batched(x)", "False", unless="is_grad_enabled()"
)
