"""The node that stands for a SyncBatchNorm in synchronized training, and its process group."""

from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.distributed import apply_pytorch_sync_batch_norm

# A graph holds only the key, so that it keeps no destroyed group and its threads alive.
PROCESS_GROUPS: WeakValueDictionary[int, Any] = WeakValueDictionary()
SINGLE_RANK, INVALID_GROUP = 0, -1  # keys that are no id


def get_group_key(layer: Any) -> int | None:
    """The key of the group that `layer` trains with. None if no process group is initialized."""
    if not dist.is_initialized():
        return None
    group = layer.process_group or dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        return INVALID_GROUP
    if group.size() == 1:
        return SINGLE_RANK
    PROCESS_GROUPS[id(group)] = group
    return id(group)


class _ResultMetadata(torch.autograd.Function):
    """Returns and saves what PyTorch's Function does, except for the values."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        formats = torch.channels_last, torch.channels_last_3d
        if not any(x.is_contiguous(memory_format=each) for each in formats):
            x = x.contiguous()
        ctx.save_for_backward(x)
        return torch.empty_like(x)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    group_key: int | None = None,
) -> Tensor:
    """F.batch_norm across ranks, as PyTorch runs it. The passes take its kind from its name.

    The tracer and the probe pass no `group_key`, and so cannot start a collective.
    """
    if group_key is None:
        return _ResultMetadata.apply(input, weight, bias)
    group = PROCESS_GROUPS[group_key]
    tensors = input, weight, bias, running_mean, running_var
    return apply_pytorch_sync_batch_norm(*tensors, eps, momentum, group, group.size())
