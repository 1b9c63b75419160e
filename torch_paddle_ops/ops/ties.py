"""The gradient of max and min, which is split among ties, and how compiled code finds the ties.

Inductor may recompute x for amax's gradient with different rounding. No element then equals the
maximum, and the gradient is NaN. An operator that is opaque to Inductor therefore finds the ties.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .operands import cast, get_compute_dtype, is_sharded
from .registry import define_custom_op


def split_gradient_among_ties(grad: Tensor, ties: Tensor, axes: tuple[int, ...]) -> Tensor:
    grad_per_tie = cast(grad, get_compute_dtype(grad.dtype)) / ties.sum(axes, keepdim=True)
    return cast(ties * grad_per_tie, grad.dtype)


@define_custom_op("extreme_and_ties(Tensor x, int[] axes, bool largest) -> (Tensor, Tensor)")
def _extreme_and_ties(x: Tensor, axes: Sequence[int], largest: bool) -> tuple[Tensor, Tensor]:
    ops = torch.ops.paddle_ops
    out = (ops.reduce_max if largest else ops.reduce_min)(x.detach(), axes, True)
    return out.contiguous(), torch.eq(x, out, out=torch.empty_like(x, dtype=torch.bool))


@torch.library.register_vmap("paddle_ops::extreme_and_ties")
def _apply_vmap_rule(info: Any, in_dims: Any, x: Tensor, axes: Sequence[int], largest: bool) -> Any:
    return _extreme_and_ties(x.movedim(in_dims[0], 0), [d + 1 for d in axes], largest), (0, 0)


@cache
def _register_sharding() -> None:
    from torch.distributed.tensor import Replicate, Shard, experimental  # slow to import

    @experimental.register_sharding(torch.ops.paddle_ops.extreme_and_ties.default)
    def get_placements(x: Any, axes: Sequence[int], largest: bool) -> Any:
        shards = [Shard(d) for d in range(x.ndim) if d not in axes]
        return [([p, p], [p, None, None]) for p in (Replicate(), *shards)]


class CompiledExtreme(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, axes: list[int], largest: bool) -> Any:
        if is_sharded(x):
            _register_sharding()
        return _extreme_and_ties(x, axes, largest)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.axes = tuple(inputs[1])
        ctx.save_for_backward(output[1])
        ctx.save_for_forward(output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> Any:
        return split_gradient_among_ties(grad, ctx.saved_tensors[0], ctx.axes), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        (ties,) = ctx.saved_tensors
        total = torch.where(ties, tangent, 0).sum(ctx.axes, keepdim=True)
        return total / ties.sum(ctx.axes, keepdim=True), None
