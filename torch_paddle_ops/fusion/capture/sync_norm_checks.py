"""Traces SyncBatchNorm.forward without its calls of torch.distributed.

The forward is told that no process group is initialized, so it ends in F.batch_norm. Where the
layer would synchronize, that call is replaced by the node of `graph/sync_batch_norm.py`.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor, fx, nn
from torch.nn import functional

from ..._compat.tracing import ConstantResult, Frame, Operand, SubstituteCall
from ...graph import sync_batch_norm
from ...graph.nodes import get_example_value
from ..errors import UnsupportedGraphError
from .call_checks import CallChecker, GetArguments
from .guards import GuardBuilder
from .operand_checks import check_tensor_operands, get_instance

# Of the devices with kernels, those that PyTorch's layer trains on in a distributed job.
SYNC_DEVICE_TYPES = ("cuda",)
_FORWARD = nn.SyncBatchNorm.forward.__code__


class SyncNormChecker:
    """Sees each call before the CallChecker does."""

    def __init__(self, guards: GuardBuilder, calls: CallChecker) -> None:
        self.frame: Any = None  # that is being interpreted
        self._guards, self._calls = guards, calls
        self._group_key: int | None = None  # from is_initialized() until the norm's node

    def check_call(self, callee: Operand, get_arguments: GetArguments) -> Any:
        if self.frame.code is _FORWARD:
            _, method, _ = self._calls.methods.get(callee.key, (None, None, None))
            if method is Tensor.item:  # of num_batches_tracked, which only becomes the momentum
                return None
            if dist.is_available() and callee.value is dist.is_initialized:
                self._group_key = self._add_group_guard(self.frame)
                return ConstantResult(False)
            if self._group_key and callee.value is functional.batch_norm:
                check_tensor_operands(*(arguments := get_arguments()))
                return SubstituteCall(sync_batch_norm.batch_norm, arguments)
        return self._calls.check_call(callee, get_arguments)

    def _add_group_guard(self, frame: Frame) -> int | None:
        guards, layer = self._guards, get_instance(frame.get_local("self"))
        call = f"{guards.bind(sync_batch_norm.get_group_key)}({guards.get_name(layer)})"
        guards.add_value(call, key := sync_batch_norm.get_group_key(layer))
        if key == sync_batch_norm.INVALID_GROUP:
            raise UnsupportedGraphError("has a process_group that this rank is no member of")
        device = get_example_value(frame.get_local("input").node).device
        if key is not None and device.type not in SYNC_DEVICE_TYPES:
            raise UnsupportedGraphError(f"trains a SyncBatchNorm on {device} in a distributed job")
        return key

    def bind_group(self, node: fx.Node) -> bool:
        """Returns whether `node` is a synchronized norm. Its fake call has run already."""
        if node.target is not sync_batch_norm.batch_norm:
            return False
        node.update_kwarg("group_key", self._group_key)
        self._group_key = None
        return True
