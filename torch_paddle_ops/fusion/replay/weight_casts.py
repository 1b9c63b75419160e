"""Casts a recording's weights in a few multi-tensor launches, where autocast takes one for each.

Outside a recording this would bypass autocast's cache, and delay the gradients that DDP reduces.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..._compat.cuda_graphs import copy_all
from ...graph.nodes import get_example_value
from ...graph.op_table import Trait, get_arguments, has_trait
from ...ops.operands import get_autocast_dtype


def is_cast_by_autocast(placeholder: fx.Node) -> bool:
    """Whether its only user is a layer that casts it to the dtype of the call's autocast."""
    x, users = get_example_value(placeholder), [*placeholder.users]
    if x.dtype != torch.float32 or len(users) != 1:
        return False
    if not has_trait(layer := users[0], Trait.CONVOLUTION | Trait.LINEAR):
        return False
    is_parameter = get_arguments(layer).input is not placeholder
    return is_parameter and get_example_value(layer).dtype == get_autocast_dtype(x)


def _cast_all(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    if torch.is_grad_enabled() or any(x is None for x in tensors):
        return [x if x is None else x.to(dtype) for x in tensors]
    copy_all(results := [torch.empty_like(x, dtype=dtype) for x in tensors], tensors)
    return results


class CastWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Any:
        results = _cast_all(weights, torch.get_autocast_dtype(weights[0].device.type))
        ctx.set_materialize_grads(False)
        pairs = zip(results, weights, strict=True)
        ctx.mark_non_differentiable(*(result for result, x in pairs if not x.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return tuple(_cast_all(gradients, torch.float32))
