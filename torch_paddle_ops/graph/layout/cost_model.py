"""The cost model's second part: each region's memory format, given its layers' implementations.

It reads only shapes, dtypes and the kind of GPU, so every run chooses alike. On tensor cores cuDNN
computes channels-last, and transposes the operands and outputs of any other call. Savings and costs
are picoseconds of a training step in half precision, measured on Hopper with torch 2.11.
"""

from typing import NamedTuple

import torch

from ..._compat.core import guard_or_false
from .convolution_costs import Choice, estimate_savings
from .implementations import Folding, Kernel

COPY_COST, TRANSPOSE_COST = 12, 4  # for each element, forward and backward
LAYER_COST = 70_000_000  # host time, which limits the step of a small batch
UNMEASURED_COST = 50  # for each element, in either direction
_MIN_CAPABILITY = {torch.float16: (7, 0), torch.bfloat16: (8, 0), torch.float32: (8, 0)}
_MIN_TF32_CHANNEL_COUNT = 16


class Region(NamedTuple):
    convolutions: list[Choice]
    copied_element_count: int  # that cross its boundary, weights included
    has_host_cost: bool = True
    is_channels_last: bool = False  # in the eager model, so that it needs no copy
    transposed_element_count: int = 0  # of the copied ones, those that our tiled kernel copies


def supports_channels_last(device: torch.device, choice: Choice) -> bool:
    """Whether such a convolution may be in a region: only on a GPU with tensor cores."""
    cudnn, layer = torch.backends.cudnn, choice.layer
    if device.type != "cuda" or torch.version.hip or layer.dtype not in _MIN_CAPABILITY:
        return False
    if layer.dtype == torch.float32 and not isinstance(choice.implementation, Kernel):
        # cuDNN may run a narrow or grouped layer in float32, but in TF32 once its shape changes.
        is_wide = min(layer.in_channels, layer.out_channels) >= _MIN_TF32_CHANNEL_COUNT
        allows_tf32 = cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        if not (is_wide and layer.groups == 1 and allows_tf32):
            return False
    has_tensor_cores = torch.cuda.get_device_capability(device) >= _MIN_CAPABILITY[layer.dtype]
    return has_tensor_cores and cudnn.is_available() and cudnn.enabled


def choose_format(region: Region) -> str | None:
    """Returns "channels_last", "contiguous", or None to leave the region as the model has it."""
    savings = implementation_savings = 0
    layer_cost = LAYER_COST if region.has_host_cost else 0
    cost = COPY_COST * region.copied_element_count
    cost -= (COPY_COST - TRANSPOSE_COST) * region.transposed_element_count
    for choice in region.convolutions:
        # A folding adds two autograd nodes to that of the weight's copy.
        cost += layer_cost * (3 if isinstance(choice.implementation, Folding) else 1)
        element_count = choice.layer.element_count
        implementation_savings += choice.savings * element_count
        if (per_element := estimate_savings(choice.layer)) is not None:
            savings += per_element * element_count
        elif not isinstance(choice.implementation, Kernel):
            cost += UNMEASURED_COST * element_count
    savings += implementation_savings
    if region.is_channels_last:
        return "contiguous" if guard_or_false(-savings > cost) else "channels_last"
    if guard_or_false(savings > cost):
        return "channels_last"
    return "contiguous" if guard_or_false(-savings > cost) else None
