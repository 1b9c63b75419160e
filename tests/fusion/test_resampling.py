"""Pools and upsampling on the resampling kernels, which the CPU emulates."""

import math
import random
from functools import partial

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
    profile_kernels,
)
from tests.support.resampling import draw_resampling
from torch_paddle_ops.graph.patterns import resampling

pytestmark = pytest.mark.usefixtures("exact_convolutions")


@pytest.fixture(autouse=True)
def _fuse_small_tensors(monkeypatch):
    monkeypatch.setattr(resampling, "MIN_ELEMENT_COUNTS", {"cpu": (0, 0), "cuda": (0, 0)})


def get_dtype_and_tolerances(device):
    """CUDA has no float64 kernels."""
    return (torch.float64, {}) if device == "cpu" else (torch.float32, {"atol": 2e-3, "rtol": 2e-3})


def count_calls(kernel_calls):
    names = kernel_calls.names
    return names.count("paddle_ops::resample") + names.count("paddle_ops::max_pool_forward")


def make_model(function, device):
    model = CustomForwardModel(lambda m, x: function(m.act(x)))
    return model.to(device, get_dtype_and_tolerances(device)[0])


@pytest.mark.parametrize("seed", range(16))
def test_random_resampling_matches_eager(seed, device):
    rng, (dtype, tolerances) = random.Random(seed), get_dtype_and_tolerances(device)
    function, sizes = draw_resampling(rng)
    x = torch.randn(2, 3, *sizes, device=device, dtype=dtype)
    # With padding, CUDA's channels-last average pool gives wrong gradients.
    if seed % 2 and not (x.is_cuda and function.func is F.avg_pool2d):
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    fused, eager = make_fused_and_eager_models(make_model(function, device))
    assert count_calls(assert_same_step(fused, eager, x, **tolerances)) > 0
    with torch.no_grad():
        assert_close(fused(x), eager(x), check_stride=True, **tolerances)


@pytest.mark.parametrize(
    "function",
    [
        partial(F.max_pool2d, kernel_size=2, dilation=2),
        partial(F.max_pool2d, kernel_size=9, stride=1, padding=4),
        lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
        partial(F.avg_pool2d, kernel_size=2, divisor_override=3),
        partial(F.interpolate, scale_factor=1.55, mode="bilinear"),
        partial(F.interpolate, scale_factor=2, mode="bilinear", antialias=True),
        partial(F.interpolate, scale_factor=2, mode="bicubic"),
        partial(F.interpolate, size=13),
        lambda x: F.avg_pool2d(x[0], 2),
    ],
)
def test_unsupported_resampling_is_left_to_pytorch(function):
    fused, eager = make_fused_and_eager_models(make_model(function, "cpu"))
    x = torch.randn(2, 3, 10, 10, dtype=torch.float64)
    assert count_calls(assert_same_step(fused, eager, x, second_order=False)) == 0


def test_max_pool_with_ties_and_special_values_matches_eager(device):
    values = torch.tensor([1, 1, 2, -math.inf, -math.inf, -math.inf, math.inf, math.nan])
    x = values[torch.randint(8, (2, 3, 20, 21))].to(device)
    x[0, 0] = -math.inf
    results = []
    for model in make_fused_and_eager_models(make_model(nn.MaxPool2d(3, 2, 1), device).float()):
        nn.init.ones_(model.act.weight)
        out = model(leaf := x.clone().requires_grad_())
        grad = torch.arange(out.numel(), device=device).view_as(out).float()
        results.append((out, torch.autograd.grad(out, leaf, grad)))
    assert "PaddleResample" in results[0][0].grad_fn.name()
    assert_close(*results, equal_nan=True, rtol=0, atol=0)


def test_batched_gradients_of_resampling_match_eager():
    x, results = torch.randn(2, 3, 4, 4, dtype=torch.float64, requires_grad=True), []
    grads = torch.randn(5, *x.shape, dtype=x.dtype)
    layers = nn.Sequential(nn.MaxPool2d(2), nn.UpsamplingBilinear2d(scale_factor=2))
    for model in make_fused_and_eager_models(make_model(layers, "cpu")):
        results.append(torch.autograd.grad(model(x), x, grads, is_grads_batched=True))
    assert_close(*results)


def test_padded_pool_stays_in_channels_last_region(device):
    dtype, tolerances = get_dtype_and_tolerances(device)
    model = CustomForwardModel(lambda m, x: m.other(F.max_pool2d(m.act(m.conv(x)), 3, 1, 1)))
    fused, eager = make_fused_and_eager_models(model.to(device, dtype))
    regions = []
    with force_memory_format(lambda region: regions.append(region) or "channels_last"):
        assert_same_step(fused, eager, torch.randn(2, 3, 6, 6).to(device, dtype), **tolerances)
    assert {len(region.convolutions) for region in regions} == {2}


@pytest.mark.skipif(
    not torch.cuda.is_available(), reason="only CUDA's autocast upsamples in float32"
)
@pytest.mark.parametrize("is_consumed", [False, True])
def test_upsampling_under_autocast_matches_eager(is_consumed):
    def forward(m, x):
        out = F.interpolate(m.act(m.conv(x)), scale_factor=2, mode="bilinear")
        return m.wide(torch.cat([out, x.repeat(1, 1, 2, 2).bfloat16()], 1)) if is_consumed else out

    model = CustomForwardModel(forward, wide=nn.Conv2d(6, 3, 1)).to("cuda", torch.float32)
    x, results = torch.randn(2, 3, 6, 6, device="cuda", requires_grad=True), []
    for variant in reversed(make_fused_and_eager_models(model)):
        with torch.autocast("cuda", torch.bfloat16), profile_kernels() as kernel_calls:
            out = variant(x)
        results.append((out, torch.autograd.grad(out.sum(), x)))
    assert count_calls(kernel_calls) == 1
    assert_close(*results, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
def test_trace_has_autocast_dtype_of_interpolation(mode, device):
    def forward(m, x):
        out = m.norm(F.interpolate(m.conv(x), size=9, mode=mode))
        return out, out.dtype

    model = CustomForwardModel(forward, norm=nn.BatchNorm2d(3)).to(device, torch.float32)
    fused, eager = make_fused_and_eager_models(model)
    x = torch.randn(2, 3, 6, 6, device=device)
    with torch.autocast(device, torch.bfloat16):
        (out, traced_dtype), (_, expected) = fused(x), eager(x)
    assert (out.dtype, traced_dtype, fused.fusion_report.captures) == (expected, expected, 1)
