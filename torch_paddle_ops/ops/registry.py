"""Defines operators from an op's kernel call and decomposition."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.core import DECOMPOSING_KEYS
from .compile_cache import add_sources_to_cache_key
from .fast_path import Function, get_parameters, make_dispatcher
from .operands import to_python_number

_LIBRARY = torch.library.Library("paddle_ops", "DEF")


def define_decomposed_op(*schemas: str, body: Function) -> Function:
    """Defines the overloads of an operator that autograd, transforms and compilers see through."""
    for schema in schemas:
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        for key in DECOMPOSING_KEYS:
            _LIBRARY.impl(schema.partition("(")[0], body, key)
    return getattr(torch.ops.paddle_ops, schemas[0].partition("(")[0])


def define_public_op(*schemas: str, kernels: Function, decomposition: Function) -> Function:
    """Defines the overloads of a public operator, for every device and transform.

    `kernels` has the schema's parameters and defaults, annotated for `make_dispatcher`. Returns the
    operator for functions and layers to call, which skips the dispatcher for ordinary eager calls.
    """
    name, parameters = schemas[0].partition("(")[0], get_parameters(kernels)
    takes_number = tuple(p.annotation == Tensor | float for p in parameters)

    def decompose(*arguments: Any) -> Any:
        for parameter, argument in zip(parameters, arguments, strict=True):
            # torch.ops lets None through for a Tensor.
            if argument is None and parameter.annotation in (Tensor, Tensor | float):
                raise RuntimeError(f"{name}: {parameter.name} is None; expected a tensor")
        add_sources_to_cache_key()
        return decomposition(*arguments)

    overloads = define_decomposed_op(
        *schemas, body=make_dispatcher(kernels, decompose, ignores_modes=True)
    )

    def dispatch(*arguments: Any) -> Any:
        pairs = zip(arguments, takes_number, strict=True)
        return overloads(*[to_python_number(value) if number else value for value, number in pairs])

    return make_dispatcher(kernels, dispatch)


def check_fake(condition: bool, message: str) -> None:
    """A fake kernel raises where csrc does."""
    if not condition:
        raise RuntimeError(f"paddle_ops: {message}")


def define_custom_op(
    schema: str, fake: Function | None = None, takes_any_layout: bool = True
) -> Callable[[Function], Function]:
    """Makes a function an internal operator that compiled code calls as it is.

    With a `fake`, which must predict the results' strides, it gets its inputs in any layout,
    unless `takes_any_layout` is False.
    """

    def register(body: Function) -> Function:
        layout = (torch.Tag.flexible_layout,) if fake and takes_any_layout else ()
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *layout))
        _LIBRARY.impl(name, body, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, fake or body, "Meta")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return getattr(torch.ops.paddle_ops, name).default

    return register


def define_composite_op(schema: str) -> Callable[[Function], Function]:
    """Makes a function an internal operator that compilers see through.

    A graph that calls an operator can be cached, and one that calls a function cannot.
    """

    def register(body: Function) -> Function:
        name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, body, "CompositeImplicitAutograd")
        return getattr(torch.ops.paddle_ops, name).default

    return register
