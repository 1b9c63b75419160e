"""Runs one model fused and unfused in float64, compares the two, and counts their layers."""

import copy
import math
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from torch_paddle_ops import fuse
from torch_paddle_ops.comparison.differences import (
    Tensors,
    compute_gradient_difference,
    compute_output_difference,
    copy_to_host,
)
from torch_paddle_ops.comparison.nesting import find_tensors

from ..common.results import Row
from .counting import EagerCounter, count_adjacent_on_kernels, profile_forward
from .models import Case

TOLERANCE = 1e-9  # of each difference, relative to the largest magnitude


def _convert_input(value: Any, device: str) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, torch.float64 if value.is_floating_point() else None)


def _perturb_vectors(model: nn.Module) -> None:
    """A norm's initial weight of 0 or 1, and its bias of 0, would hide errors."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.squeeze().dim() <= 1:
            tensor += torch.rand_like(tensor) / 4


def _run_forward(case: Case) -> Any:
    torch.manual_seed(0)
    numpy.random.seed(0)  # for Wav2Vec2's masks
    return case.model(*case.args, **case.kwargs)


def _run_step(case: Case) -> tuple[Any, Tensors, Tensors, Tensors]:
    """Returns what must be equal, and then the outputs, gradients and buffers."""
    result = _run_forward(case)
    outputs = find_tensors(result)
    sum(out.sin().sum() for out in outputs.values() if out.requires_grad).backward()
    gradients = {name: p.grad for name, p in case.model.named_parameters() if p.grad is not None}
    layouts = {name: (type(x), x.dtype, x.stride()) for name, x in outputs.items()}
    tensors = map(copy_to_host, (outputs, gradients, dict(case.model.named_buffers())))
    return (type(result), layouts, [*gradients]), *tensors


def _compare_steps(fused: Case, eager: Case) -> Row:
    metadata, outputs, gradients, buffers = zip(_run_step(fused), _run_step(eager), strict=True)
    has_same_metadata = metadata[0] == metadata[1]
    return {
        "outputs": compute_output_difference(*outputs) if has_same_metadata else math.inf,
        "gradients": compute_gradient_difference(*gradients),
        "buffers": compute_output_difference(*buffers) or 0.0,
    }


def measure_case(case: Case, device: str) -> Row:
    """The model is in training mode. Its three calls are too few for a replay, which hides ops."""
    model = case.model.to(device, torch.float64).train()
    _perturb_vectors(model)
    args = tuple(_convert_input(value, device) for value in case.args)
    kwargs = {name: _convert_input(value, device) for name, value in case.kwargs.items()}
    eager, fused = Case(copy.deepcopy(model), args, kwargs), Case(fuse(model), args, kwargs)
    counter = EagerCounter()
    counter.run(eager.model, lambda: _run_forward(eager))
    _run_forward(fused)  # a forward that fills a cache is captured only at its second call
    differences = _compare_steps(fused, eager)
    profile = profile_forward(lambda: _run_forward(fused))
    report = model.fusion_report.take_snapshot()
    activation_count = len(counter.activations)
    counts = {
        "norms": [profile.kernel_norm_count, counter.norm_count],
        "activations": [activation_count - profile.aten_activations.total(), activation_count],
    }
    reported = {name: [report.counts[name].on_kernels, sum(report.counts[name])] for name in counts}
    adjacent = [count_adjacent_on_kernels(counter, profile), len(counter.adjacent_activations)]
    return counts | {
        "adjacent_activations": adjacent,
        "reported": reported,
        "differences": differences,
        "matches": max(differences.values()) <= TOLERANCE,
        "captures": report.captures,
        "fallback_reason": report.fallback_reason.partition(", in ")[0],  # without local paths
    }
