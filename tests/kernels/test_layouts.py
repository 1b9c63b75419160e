"""Layouts with a dedicated tiling strategy, at sizes that the property tests rarely draw."""

import pytest
import torch

from tests.support import cases, reference
from tests.support.reference import FLOATS, ops, to_float64
from torch_paddle_ops import nn


def check_prelu_layouts(x, grad_output, alpha):
    actual = torch.autograd.grad(
        ops.prelu(x.requires_grad_(), alpha.requires_grad_()), [x, alpha], grad_output
    )
    aligned_shape = [len(alpha)] + [1] * (x.dim() - 2)
    _, dx, dalpha = reference.compute_prelu(
        grad_output.double(), x.double(), alpha.double().view(aligned_shape)
    )
    reference.assert_gradient(actual[0], x, dx)
    reference.assert_gradient(actual[1], alpha, dalpha, aligned_shape)


def check_lerp_layouts(x, y, w, grad_output):
    operands = [t.requires_grad_() for t in (x, y, w)]
    value, *terms = reference.compute_lerp(*map(to_float64, (grad_output, x, y, w)))
    out = ops.lerp(x, y, w)
    for actual, operand, exact in zip(
        torch.autograd.grad(out, operands, grad_output), operands, terms, strict=True
    ):
        reference.assert_gradient(actual, operand, exact)
    with torch.no_grad():
        scale = 2 * (to_float64(x).abs() + to_float64(y).abs())
        ops.lerp_(x, y, w)  # has no output buffer to transpose into
    for actual in out, x:
        reference.assert_rounded(actual, value, scale)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(5, 70, 33, 31), (130, 45, 7, 7)], ids=str)
def test_prelu_with_grad_output_in_other_format_matches_reference(shape, dtype, device):
    contiguous = torch.randn(shape, device=device).to(dtype)
    channels_last = torch.randn_like(contiguous, memory_format=torch.channels_last)
    for x, grad_output in (contiguous, channels_last), (channels_last, contiguous):
        check_prelu_layouts(x, grad_output, torch.randn(shape[1], device=device).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_ops_above_max_kernel_rank_match_reference(dtype, device):
    x, grad_output = torch.randn(2, *[3] * 9, device=device).to(dtype)
    check_prelu_layouts(
        x, grad_output.permute(*range(8, -1, -1)), torch.randn(3, device=device).to(dtype)
    )
    cases.assert_reduction("max", x.permute(*range(7, -1, -1), 8).requires_grad_(), [-1])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(5, 70, 33, 31), (130, 45, 7, 7)], ids=str)
def test_lerp_with_operands_in_other_format_matches_reference(shape, dtype, device):
    x = torch.randn(shape, device=device).to(dtype)
    y, w, grad_output = (torch.rand_like(x, memory_format=torch.channels_last) for _ in range(3))
    check_lerp_layouts(x, y, w, grad_output)


def embed_in_nan_padding(values, axes):
    """Returns `values` as a slice of a NaN-filled tensor that is padded along `axes`."""
    padded = values.new_full([n + 3 * (d in axes) for d, n in enumerate(values.shape)], torch.nan)
    return padded[tuple(map(slice, values.shape))].copy_(values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(5, 7, 30, 45), (3, 60, 6, 9), (2, 3, 5, 2500)], ids=str)
@pytest.mark.parametrize(
    "weight_axes", [(), (1,), (3,), (0, 1, 2), (0, 2, 3), (0, 1, 2, 3)], ids=str
)
def test_lerp_with_differently_sliced_operands_matches_reference(weight_axes, shape, dtype, device):
    values = torch.randn(3, *shape, device=device).to(dtype)
    w = torch.rand([n if d in weight_axes else 1 for d, n in enumerate(shape)], device=device).to(
        dtype
    )
    for axes in ([3], [], []), ([2, 3], [1], [3]), ([1], [2], [1, 2]), ([], [1, 3], [2]):
        x, y, grad_output = map(embed_in_nan_padding, values, axes)
        check_lerp_layouts(x, y, w, grad_output)
        assert x._base.isnan().sum() == x._base.numel() - x.numel()


def get_large_row_count(length, device):
    """Returns an odd row count that is large enough to fill a GPU with thread groups."""
    return (6_000_000 if device == "cuda" else 100_000) // length | 1


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [32, 45, 64, 200, 515, 1001, 4095])
def test_ops_with_per_row_parameter_match_reference(length, dtype, device):
    x, y, grad_output = (
        torch.rand(3, get_large_row_count(length, device), length, device=device).add(0.5).to(dtype)
    )
    x, p = x.clone().requires_grad_(), torch.rand_like(x[:, :1]).requires_grad_()
    for out, (value, *terms), ulps in (
        (ops.lerp(x, y, p), reference.compute_lerp(*map(to_float64, (grad_output, x, y, p))), 4),
        (
            ops.elementwise_pow(x, p),
            reference.compute_pow(*map(to_float64, (grad_output, x, p))),
            cases.get_pow_ulps(dtype),
        ),
    ):
        reference.assert_rounded(out, value, ulps=ulps)
        dx, dp = torch.autograd.grad(out, [x, p], grad_output)
        reference.assert_gradient(dx, x, terms[0], ulps=ulps)
        reference.assert_gradient(dp, p, terms[-1], ulps=ulps)


@pytest.mark.parametrize("length", [64, 515])
def test_inplace_prelu_with_many_channels_matches_reference(length, device):
    leaf = torch.randn(
        1, get_large_row_count(length, device), length, device=device, requires_grad=True
    )
    layer, grad_output = nn.PReLU(leaf.size(1), device=device, inplace=True), torch.randn_like(leaf)
    torch.nn.init.uniform_(layer.weight, -2, -0.5)
    out = layer(leaf.clone())
    dx, dalpha = torch.autograd.grad(out, [leaf, layer.weight], grad_output)
    value, *terms = reference.compute_prelu(
        to_float64(grad_output), to_float64(leaf), to_float64(layer.weight)[:, None]
    )
    reference.assert_rounded(out, value)
    reference.assert_rounded(dx, terms[0])
    reference.assert_gradient(dalpha, layer.weight, terms[1], (leaf.size(1), 1), 4)


def test_ops_on_sparse_tensors_fall_back_to_torch(device):
    x = torch.tensor([[0.0], [3.0]], device=device).to_sparse()
    assert ops.elementwise_pow(x, 2).to_dense().tolist() == [[0], [9]]
    assert ops.reduce_sum(x, [1]).to_dense().tolist() == [0, 3]
