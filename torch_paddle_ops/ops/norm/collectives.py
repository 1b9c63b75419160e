"""What the ranks of a synchronized batch norm exchange, and how they merge it.

The collectives and their payloads are those of torch.nn.SyncBatchNorm, so any rank may run that
layer instead. No value is read on the host.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat.distributed import gather_rows
from ..kernels import define_kernel_op
from .config import RunningStats

_RANK_SCHEMA = "Tensor statistics, Tensor? input_bias, float eps"
_make_payload = define_kernel_op(f"sync_norm_payload({_RANK_SCHEMA}, int element_count) -> Tensor")
_merge_payloads = define_kernel_op(
    f"sync_norm_merge({_RANK_SCHEMA}, Tensor payloads, Tensor? weight, Tensor(a!)? running_mean, "
    "Tensor(b!)? running_var, Tensor? num_batches_tracked, float momentum) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)


class RankStatistics(NamedTuple):
    statistics: Tensor  # [2, C]: the mean without input_bias, and the biased variance
    input_bias: Tensor | None
    eps: float


class GradientScales(NamedTuple):
    """The factors of the gradients of bias and weight, before and after their all-reduce."""

    payload: Tensor
    coefficients: Tensor


def merge_statistics(
    rank: RankStatistics, element_count: int, weight: Tensor | None, stats: RunningStats, group: Any
) -> tuple[Tensor, Tensor, GradientScales]:
    """Returns all ranks' mean and variance, and updates the running statistics."""
    payloads = gather_rows(_make_payload(*rank, element_count), group)
    running_mean, running_var, batch_count, momentum = stats
    if batch_count is not None:
        batch_count.add_(1)
    rate = (batch_count, 0.0) if momentum is None else (None, momentum)
    mean, variance, *scales = _merge_payloads(
        *rank, payloads, weight, running_mean, running_var, *rate
    )
    return mean, variance, GradientScales(*scales)


def merge_gradients(
    grad_bias: Tensor, grad_weight: Tensor, scales: GradientScales | None, group: Any
) -> Tensor:
    """Returns the gradient coefficients, [2, C]. A rank without elements passes no `scales`."""
    payload = torch.cat((grad_bias, grad_weight))
    dist.all_reduce(payload.mul_(scales.payload) if scales else payload, dist.ReduceOp.SUM, group)
    return (payload.mul_(scales.coefficients) if scales else payload).view(2, -1)
