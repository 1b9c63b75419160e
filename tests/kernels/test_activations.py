"""The activations that follow a norm, against PyTorch's own in float64."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.marks import each_dispatch_path
from tests.support.norm_reference import compute_reference_norm
from tests.support.reference import FLOATS, assert_kernels_called, assert_rounded, ops
from tests.support.tensors import make_channels_last_view
from torch_paddle_ops.nn import NormPReLU
from torch_paddle_ops.ops.norm.activations import identify_activation

LAYERS = nn.ReLU6(), nn.Hardswish(), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.ELU(0.7)
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=str)


def apply_alone(layer, x):
    kind, slope = identify_activation(type(layer), layer)
    config = "none", 0, False, 0.0, slope, False, False, None, int(kind)
    return ops.norm_chain(x, *[None] * 8, 0.0, *config)


def apply_reference(layer, x):
    """On CUDA, PyTorch's float64 Hardswish has a float32 constant."""
    return layer(x.double().cpu()).to(x.device)


def compute_value_and_slope(function, x):
    out = function(x := x.detach().requires_grad_())
    return out.detach(), torch.autograd.grad(out, x, torch.ones_like(out))[0]


@each_layer
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activation_over_its_range_matches_float64(layer, dtype, device):
    magnitudes = torch.cat([torch.logspace(-30, 4, 1000), torch.arange(0, 10, 2**-8)])
    x = torch.cat([magnitudes, -magnitudes])[None, None].to(device, dtype)
    with assert_kernels_called("norm_forward", "norm_backward"):
        value, slope = compute_value_and_slope(lambda x: apply_alone(layer, x), x)
    expected_value, expected_slope = compute_value_and_slope(
        partial(apply_reference, layer), x.double()
    )
    assert_rounded(value, expected_value, x.double().abs(), 4)
    # The derivatives multiply the rounding error of 1 - sigmoid(u) by about u, as PyTorch's do.
    z = x.double().abs().clamp(max=16)
    u = 1.6 * z + 0.07 * z**3 if getattr(layer, "approximate", "") == "tanh" else z
    assert_rounded(slope, expected_slope, 1 + u, 4)


@pytest.mark.parametrize("layer", [nn.SiLU(), nn.GELU()], ids=str)
def test_activation_in_negative_tail_keeps_relative_accuracy(layer, device):
    x = torch.linspace(-12, -1, 500, device=device)[None, None]
    z = x.double()
    factor = z.sigmoid() if isinstance(layer, nn.SiLU) else torch.erfc(-z / math.sqrt(2)) / 2
    assert_close(apply_alone(layer, x).double(), z * factor, rtol=2e-5, atol=0)


@each_layer
@each_dispatch_path
def test_activation_with_special_values_matches_torch(layer, dispatch_path, device):
    values = [0, -0.0, 3, -3, 6, 1e30, -1e30, math.inf, -math.inf, math.nan] * 8
    x = torch.tensor([[values]], device=device, dtype=torch.float64)
    value, slope = compute_value_and_slope(lambda x: dispatch_path(apply_alone)(layer, x), x)
    expected_value, expected_slope = compute_value_and_slope(partial(apply_reference, layer), x)
    assert_close(value, expected_value, equal_nan=True)
    # At NaN, PyTorch's scalar and vectorized kernels differ.
    assert_close(slope[~x.isnan()], expected_slope[~x.isnan()], equal_nan=True)


@each_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(6, 16, 20, 24), (5, 6, 7, 7)], ids=str)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, make_channels_last_view])
def test_norm_with_activation_matches_float64(layer, dtype, shape, layout, device):
    for groups, has_residual in (0, False), (0, True), (2, False), (2, True):
        norm = nn.GroupNorm(groups, shape[1]) if groups else nn.BatchNorm2d(shape[1])
        nn.init.uniform_(norm.weight, 1, 4), nn.init.normal_(norm.bias)
        x, residual, grad = (layout(torch.randn(shape, device=device).to(dtype)) for _ in range(3))
        leaves = [x.requires_grad_(), *norm.to(device).parameters()]
        leaves += [residual.requires_grad_()] * has_residual
        with assert_kernels_called("norm_forward", "norm_backward"):
            out = NormPReLU(norm, layer)(x, *leaves[3:])
            actual = out, *torch.autograd.grad(out, leaves, grad)
        exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
        z = compute_reference_norm(exact[0], None, None, *exact[1:3], None, groups) + sum(exact[3:])
        expected = layer(z), *torch.autograd.grad(layer(z), exact, grad.double())
        for result, value in zip(actual, expected, strict=True):
            tolerance = max(torch.finfo(result.dtype).eps, 1e-5) * value.abs().max().item()
            assert_close(result.double(), value, rtol=0, atol=tolerance)
