"""The norms' values and gradients against float64, their accuracy, and their special values."""

import math
import statistics
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

from tests.support import reference
from tests.support.cases import SEEDS, make_seeded_rng
from tests.support.marks import each_dispatch_path
from tests.support.norm_cases import check_norm
from tests.support.norm_reference import compute_moments, compute_reference_norm
from tests.support.reference import FLOATS, assert_kernels_called, ops
from tests.support.tensors import make_channels_last_view
from torch_paddle_ops import functional as F

each_layout = pytest.mark.parametrize(
    "layout",
    [torch.Tensor.contiguous, make_channels_last_view],
    ids=["contiguous", "channels last"],
)


def run_norm(x, groups, weight=None, bias=None, alpha=None, residual=None):
    """Runs a group norm or, if `groups` is 0, a batch norm in training mode."""
    if groups:
        return F.group_norm_prelu(x, groups, weight, bias, 1e-5, alpha, residual)
    return F.batch_norm_prelu(x, None, None, weight, bias, True, 0.1, 1e-5, alpha, residual)


@given(seed=SEEDS)
def test_norm_with_random_inputs_matches_float64(device, seed):
    check_norm(make_seeded_rng(seed), device)


def test_float64_norm_with_leading_outlier_is_accurate(device):
    """With this shape, the first partial state holds little but the outlier."""
    x = torch.randn(9, 17, 600, dtype=torch.float64).mT
    x[0, 0, 0] = 1e3
    terms = [*map(Fraction, x[:, 0].flatten().tolist())]
    deviation = math.sqrt(statistics.pvariance(terms) + Fraction(1e-5))
    expected = float(terms[0] - statistics.mean(terms)) / deviation
    assert abs(run_norm(x.to(device), 0)[0, 0, 0].item() - expected) <= 8 * math.ulp(expected)


@pytest.mark.parametrize(
    "shape",
    [
        [70, 45, 7, 7],
        [6, 131, 20, 21],
        [16, 64, 16, 16],
        [1, 6, 50021],
        [3, 4, 40000],
        [2, 1, 100003],
        [3000, 12, 3],
        [8209, 3, 45],
        [700, 32, 2, 2],
        [9001, 45],
        [33, 4096],
        [100003, 2],
        [3, 4, 2, 3, 5, 2, 7, 9],
    ],
    ids=str,
)
@each_layout
def test_norm_with_large_shapes_matches_float64(shape, layout, device):
    """The shapes span several tiles and threads, and cover every tiling strategy."""
    for seed, kind in enumerate(["batch"] * 4 + ["group"] * 4 + ["instance", None]):
        check_norm(make_seeded_rng(seed + sum(shape)), device, shape, layout, kind, "kernels")


@pytest.mark.parametrize("channels", [35, 600, 2100])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_norm_on_slice_matches_dense_bitwise(channels, dtype):
    """The CPU kernel processes dense rows in blocks, and the rows of a slice one at a time."""
    for rows in *range(2, 14), 301:
        x, grad_output = (
            torch.randn(rows, channels + 5, dtype=dtype)[:, :channels] for _ in range(2)
        )
        parameters = [torch.randn(channels, dtype=dtype, requires_grad=True) for _ in range(3)]
        results = []
        for data, data_grad_output in (x, grad_output), (x.contiguous(), grad_output.contiguous()):
            with assert_kernels_called("norm_forward", "norm_backward"):
                out = run_norm(data.requires_grad_(), 0, *parameters)
                results.append(
                    (out, *torch.autograd.grad(out, [data, *parameters], data_grad_output))
                )
        assert_close(*results, rtol=0, atol=0)


def test_norm_above_max_kernel_rank_matches_float64(device):
    def pad_strides(values):
        buffer = values.new_zeros([n + 1 for n in values.shape])
        return buffer[tuple(map(slice, values.shape))].copy_(values)

    for seed in range(12):
        check_norm(
            make_seeded_rng(seed),
            device,
            [3, 4, 2, 3, 2, 2, 3, 2, 2],
            pad_strides,
            dispatch_path="kernels",
        )


def assert_within_error_bound(actual, x, groups):
    mean, variance = compute_moments(x.double(), groups)
    exact = (x.double() - mean) / (variance + 1e-5).sqrt()
    error = (actual - exact).abs() / exact.abs().clamp(min=1)
    assert (error / (1e-5 + 3e-7 * mean.abs() / variance.sqrt())).max() <= 1


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (3, 1), (100, 0.1), (-1e4, 1), (1e6, 30)])
@pytest.mark.parametrize("groups", [0, 1, 3, 6])
@each_layout
@each_dispatch_path
def test_norm_with_large_mean_is_accurate(mean, deviation, groups, layout, dispatch_path, device):
    for shape in (4, 6, 111, 113), (50, 6, 7, 7):
        x = layout(mean + deviation * torch.randn(shape, device=device))
        assert_within_error_bound(dispatch_path(run_norm)(x, groups), x, groups)


@pytest.mark.parametrize("outlier", [1e3, -1e7])
@pytest.mark.parametrize("groups", [0, 2])
@each_layout
@each_dispatch_path
def test_norm_with_outlier_is_accurate(outlier, groups, layout, dispatch_path, device):
    for index in 0, 1, 8, 256, 4096, 12345, -1:
        x = layout(torch.randn(2, 4, 30000, device=device) + 1)
        x[0, :, index] = outlier
        assert_within_error_bound(dispatch_path(run_norm)(x, groups), x, groups)


@each_dispatch_path
def test_norm_over_four_million_rows_is_accurate(dispatch_path, device):
    x = 3 + torch.randn(4_000_000, 4, device=device)
    exact = compute_reference_norm(x.double(), None, None, None, None, None)
    assert (dispatch_path(run_norm)(x, 0) - exact).abs().max() <= 1e-5


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("groups", [0, 1, 3])
@each_layout
@each_dispatch_path
def test_norm_of_constant_returns_exact_bias(dtype, groups, layout, dispatch_path, device):
    weight, bias = torch.randn(2, 3, device=device, dtype=dtype)
    for value in 0.1, -777.7, 60000 if dtype == torch.float16 else 12_345_678:
        for shape in (7, 3, 11), (5, 3, 20011):
            x = layout(torch.full(shape, value, device=device, dtype=dtype))
            assert torch.equal(
                dispatch_path(run_norm)(x, groups, weight, bias), bias[:, None].expand(shape)
            )


def test_norm_of_one_sample_with_channels_last_grad_output_matches_reference(device):
    x = torch.randn(1, 4, 5, 6, device=device, dtype=torch.float64, requires_grad=True)
    grad_output = make_channels_last_view(torch.randn_like(x))
    exact = compute_reference_norm(x, None, None, None, None, None, groups=4)
    assert_close(
        torch.autograd.grad(run_norm(x, 4), x, grad_output),
        torch.autograd.grad(exact, x, grad_output),
    )


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("groups", [0, 5, 45])
@each_layout
def test_norm_backward_uses_forward_activation_branch(groups, layout, dtype, create_graph, device):
    x = layout(torch.randn(6, 45, 7, 9, device=device, dtype=dtype) * 3 + 1)
    weight, bias = torch.randn(2, 45, device=device, dtype=dtype)
    # The residual cancels the norm's output, so that rounding errors select the branch.
    residual = -compute_reference_norm(x, None, None, weight, bias, None, groups)
    alpha = x.new_tensor([0.5])
    out = run_norm(x, groups, weight, bias, alpha, residual.requires_grad_())
    (slopes,) = torch.autograd.grad(out, residual, torch.ones_like(x), create_graph=create_graph)
    assert 0.05 < (out > 0).double().mean() < 0.95
    assert torch.equal(slopes, torch.where(out > 0, 1, alpha))


@pytest.mark.parametrize("groups", [0, 3])
@each_layout
def test_norm_backward_without_residual_uses_forward_activation_branch(groups, layout, device):
    x = torch.randn(6, 3, 500, device=device)
    x[..., ::2] = 0.7 + 2.0**-24 * torch.randint(-3, 4, (6, 3, 250), device=device)
    x = layout(x[:1].expand_as(x)).requires_grad_()
    weight, alpha = x.new_tensor([1.3, -0.6, 2.1]), x.new_tensor([-1.0])
    bias = -compute_reference_norm(x.detach(), None, None, weight, None, None, groups)[0, :, 0]
    out, grad_output = run_norm(x, groups, weight, bias, alpha), torch.randn_like(x)
    z = run_norm(x, groups, weight, bias)
    assert torch.equal(out, z.abs())
    expected = torch.autograd.grad(z, x, torch.where(z > 0, grad_output, -grad_output))
    assert_close(torch.autograd.grad(out, x, grad_output), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("reference_function", "negative_slope", "is_relu"),
    [
        (torch.relu, 1.0, True),
        (lambda x: torch.nn.functional.leaky_relu(x, 0.25), 0.25, False),
        (lambda x: torch.nn.functional.leaky_relu(x, 0.0), 0.0, False),
    ],
    ids=["relu", "leaky", "slope 0"],
)
@each_dispatch_path
def test_fixed_slope_activation_with_special_values_match_torch(
    reference_function, negative_slope, is_relu, create_graph, dtype, dispatch_path, device
):
    x, grad_output = reference.make_grid(
        reference.SPECIALS, [1, -2, math.inf, math.nan], dtype=dtype, device=device
    )
    x, grad_output = x[None].requires_grad_(), grad_output[None]
    config = "none", 0, False, 0.0, negative_slope, is_relu, False, None
    out = dispatch_path(ops.norm_chain)(x, *[None] * 8, 0.0, *config)
    actual = out, *torch.autograd.grad(out, x, grad_output, create_graph=create_graph)
    assert_close(
        actual,
        (reference_function(x), *torch.autograd.grad(reference_function(x), x, grad_output)),
        rtol=0,
        atol=0,
        equal_nan=True,
    )


@each_dispatch_path
def test_norm_with_zero_preactivation_uses_negative_slope(dispatch_path, device):
    x = torch.ones(4, 2, device=device)
    bias = torch.zeros(2, device=device, requires_grad=True)
    out = dispatch_path(run_norm)(x, 0, None, bias, x.new_tensor([0.25, -3.0]))
    assert torch.autograd.grad(out.sum(), bias)[0].tolist() == [1, -12]


def test_norm_with_half_input_accumulates_in_float32(device):
    x = torch.tensor([[-60000.0], [60000.0]], device=device).repeat(500, 1).half()
    weight, alpha = (torch.ones(1, device=device, requires_grad=True) for _ in range(2))
    with assert_kernels_called("norm_forward", "norm_backward"):
        out = run_norm(x, 0, weight, None, alpha)
        gradients = torch.autograd.grad(out, [weight, alpha], out * 300)
    assert torch.equal(out, x.sign())
    assert [grad.item() for grad in gradients] == pytest.approx([300_000, 150_000], rel=1e-6)
