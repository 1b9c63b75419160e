"""Squeeze-and-excitation's mean and gate."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tests.support.fused import (
    CustomForwardModel,
    assert_same_step,
    force_memory_format,
    make_fused_and_eager_models,
    make_images,
    profile_kernels,
)
from torch_paddle_ops.graph.patterns import gate
from torch_paddle_ops.ops import reformat

FORWARD, REDUCE = "paddle_ops::gate_forward", "paddle_ops::gate_reduce"


@pytest.fixture(autouse=True)
def _fuse_small_gates(monkeypatch):
    monkeypatch.setattr(gate, "MIN_ELEMENT_COUNTS", dict.fromkeys(["cpu", "cuda"], (1, 1)))


def excite(m, pooled):
    return m.other(pooled).sigmoid()


def run_residual_block(m, x):
    h = m.conv(x)
    h = h * excite(m, F.adaptive_avg_pool2d(h, 1))
    h += x
    return h


def run_gate_first(m, x):
    h = m.conv(x)
    return x + excite(m, h.mean((-1, -2), keepdim=True)) * h


def run_flat_mean(m, x):
    h = m.conv(x).flatten(2)
    return torch.mul(h, torch.mean(h, 2).tanh()[..., None])


def return_each_value(m, x):
    h = m.conv(x)
    pooled = F.adaptive_avg_pool2d(h, 1)
    return torch.cat([(h * pooled).flatten(1), pooled.flatten(1), h.flatten(1)], 1)


def mutate_after_mean(m, x):
    h = m.conv(x)
    scale = excite(m, h.mean((2, 3), keepdim=True))
    return h.mul_(2) * scale


def use_constant_gate(m, x):
    h = m.conv(x)
    out = h * h.detach().amax((2, 3), keepdim=True)
    h.zero_()  # which the product did not save
    return out


def use_other_axes(m, x):
    h = m.conv(x)
    return h * h.mean((1, 2), keepdim=True)


# Each with its counts of means and of gates on the kernels.
@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (run_residual_block, (1, 1)),
        (run_gate_first, (1, 1)),
        (run_flat_mean, (1, 1)),
        (return_each_value, (0, 1)),
        (mutate_after_mean, (0, 1)),
        (use_constant_gate, (0, 1)),
        (use_other_axes, (0, 0)),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_training_step_matches_eager(device, forward, expected, layout):
    model = CustomForwardModel(forward).to(device, memory_format=layout)
    fused, eager = make_fused_and_eager_models(model)
    names = assert_same_step(fused, eager, make_images(device).to(memory_format=layout)).names
    if layout is torch.contiguous_format:
        assert (names.count("PaddleMean"), names.count("PaddleGate")) == expected


@pytest.mark.parametrize("rank", [1, 2])
def test_region_with_transposed_copies_matches_eager(device, monkeypatch, rank):
    def forward(m, x):
        h = m.first(x)
        return m.second(h * h.mean([*range(2, h.dim())], keepdim=True).sigmoid() + h.tanh())

    monkeypatch.setattr(reformat, "MIN_TRANSPOSED_COUNT", 1)
    layer = nn.Conv1d if rank == 1 else nn.Conv2d
    model = CustomForwardModel(forward, first=layer(40, 36, 1), second=layer(36, 34, 1))
    fused, eager = make_fused_and_eager_models(model.to(device))
    x = torch.randn(2, 40, *[(49,), (7, 7)][rank - 1], device=device, dtype=torch.float64)
    with force_memory_format("channels_last"):
        names = assert_same_step(fused, eager, x).names
    assert {FORWARD, REDUCE, "paddle_ops::contiguous"} <= set(names)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_half_precision_inference_rounds_once(device, dtype, layout):
    def forward(m, x):
        return F.adaptive_avg_pool2d(x, 1), x * m.scale + x.flip(0)

    scale = torch.randn(2, 3, 1, 1).to(device, dtype)
    model = CustomForwardModel(forward)
    model.scale = scale
    fused, eager = make_fused_and_eager_models(model)
    x = torch.randint(-50, 50, (2, 3, 4, 4)).to(device, dtype, memory_format=layout)
    x[0, 0, 0, 0] = torch.inf
    with torch.no_grad(), profile_kernels() as kernel_calls:
        actual = fused(x)
    expected = [each.to(dtype) for each in eager(x.double())]
    assert_close(actual, expected, rtol=0, atol=0)
    assert [each.stride() for each in actual] == [each.stride() for each in eager(x)]
    assert {FORWARD, REDUCE} <= set(kernel_calls.names)
