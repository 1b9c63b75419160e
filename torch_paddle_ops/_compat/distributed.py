"""The private torch names behind a synchronized batch norm."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.modules._functions import SyncBatchNorm

apply_pytorch_sync_batch_norm: Callable[..., Tensor] = SyncBatchNorm.apply


def gather_rows(row: Tensor, group: Any) -> Tensor:
    """Returns [world_size, len(row)], by the collective that PyTorch's layer uses on `group`."""
    rows = row.new_empty(group.size(), len(row))
    if group._get_backend_name() == "gloo":
        dist.all_gather([*rows.unbind()], row, group)
    else:  # torch 2.14 deprecates the second name
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(rows.view(-1), row, group)
    return rows
