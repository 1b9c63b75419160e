"""Tensors with over 2^31 elements on the CPU and 2^32 on a GPU, checked at both ends."""

import pytest
import torch

from tests.support import reference
from tests.support.cases import REDUCERS
from tests.support.norm_reference import compute_reference_norm
from tests.support.reference import assert_gradient, assert_rounded, ops, to_float64
from torch_paddle_ops import functional as F
from torch_paddle_ops import nn

pytestmark = pytest.mark.huge
WIDTH, TILE_ROWS = 1001, 4099
END_SLICES = slice(None, 3 * TILE_ROWS), slice(-3 * TILE_ROWS, None)


def make_tiled_matrix(device, low=-1.0):
    """Returns a random tile and a matrix that repeats it, so that reference sums are cheap."""
    tile = torch.empty(TILE_ROWS, WIDTH, device=device).uniform_(low, 2).bfloat16()
    return tile, tile.repeat((2**31 if device == "cpu" else 2**32) // tile.numel() + 1, 1)


@pytest.mark.parametrize("shape", [(), (WIDTH,)], ids=str)
@pytest.mark.parametrize("op", ["prelu", "lerp", "pow"])
def test_elementwise_op_on_huge_tensor_matches_reference(op, shape, device):
    tile, x = make_tiled_matrix(device, 0.1 if op == "pow" else -1)
    parameter = torch.rand(shape, device=device).bfloat16().requires_grad_()
    others = [torch.randn(WIDTH, device=device).bfloat16()] * (op == "lerp")
    out = getattr(ops, op.replace("pow", "elementwise_pow"))(x.requires_grad_(), *others, parameter)
    value, dx_terms, *_, terms = getattr(reference, f"compute_{op}")(
        to_float64(tile), to_float64(tile), *map(to_float64, others), to_float64(parameter)
    )
    dx, dparameter = torch.autograd.grad(out, [x, parameter], x.detach())
    for end in END_SLICES:
        assert_rounded(out[end], value.repeat(3, 1), 4, ulps=128)
        assert_rounded(dx[end], dx_terms.repeat(3, 1), ulps=128)
    assert_gradient(dparameter, parameter, terms * (len(x) // TILE_ROWS), ulps=128)


def test_lerp_lists_on_huge_tensor_matches_reference(device):
    tile, x = make_tiled_matrix(device)
    small_tensor = x.new_zeros(3)
    F.lerp_([x, small_tensor], [torch.ones_like(x), small_tensor + 1], 0.25)
    tile = tile.double().lerp(x.new_ones(1).double(), 0.25).bfloat16()
    assert all(torch.equal(chunk, tile) for chunk in x.split(TILE_ROWS))
    assert small_tensor.tolist() == [0.25] * 3


def test_inplace_ops_on_huge_tensor_match_reference(device):
    tile, x = make_tiled_matrix(device)
    ops.lerp_(x, x.new_ones(WIDTH), 0.25)
    tile = tile.double().lerp(x.new_ones(1).double(), 0.25).bfloat16()
    assert all(torch.equal(x[end], tile.repeat(3, 1)) for end in END_SLICES)

    layer = nn.PReLU(WIDTH, -0.5, device, inplace=True)
    out = layer(x.requires_grad_().clone())
    dx, dalpha = torch.autograd.grad(out, [x, layer.weight], out.detach())
    value = reference.compute_prelu(to_float64(tile), to_float64(tile), to_float64(layer.weight))[0]
    _, dx_terms, terms = reference.compute_prelu(value, to_float64(tile), to_float64(layer.weight))
    assert all(torch.equal(dx[end].double(), dx_terms.repeat(3, 1)) for end in END_SLICES)
    assert_gradient(dalpha, layer.weight, terms * (len(x) // TILE_ROWS), ulps=64)


@pytest.mark.parametrize("op", REDUCERS)
def test_reduction_on_huge_tensor_matches_reference(op, device):
    tile, x = make_tiled_matrix(device)
    x, exact_x = (
        x.view(-1, 11, 91).requires_grad_(),
        to_float64(tile).view(-1, 11, 91).requires_grad_(),
    )
    with reference.assert_kernels_called(f"reduce_{op}_forward"):
        out, exact = getattr(ops, f"reduce_{op}")(x, [-1]), REDUCERS[op](exact_x, -1)
    (dx,), (exact_dx,) = (
        torch.autograd.grad(out, x, out),
        torch.autograd.grad(exact, exact_x, to_float64(out[:TILE_ROWS])),
    )
    for end in END_SLICES:
        assert_rounded(out[end], exact.detach().repeat(3, 1), 91)
        assert_rounded(dx[end], exact_dx.repeat(3, 1, 1))


@pytest.mark.parametrize(
    ("groups", "view"),
    [
        (0, lambda rows: rows),
        (0, lambda rows: rows.view(-1, 7, 143)),
        (1, lambda rows: rows.view(1, -1, WIDTH).mT),
        (7, lambda rows: rows.view(-1, 77, 13)),
    ],
    ids=["rank 2", "spatial", "one channels-last group", "many groups"],
)
def test_norm_on_huge_tensor_matches_reference(groups, view, device):
    """Repeating the tile changes no statistic."""
    tile, x = make_tiled_matrix(device)
    repeats, exact_x = len(x) // TILE_ROWS, to_float64(tile).requires_grad_()
    vectors = [*torch.rand(3, view(tile).shape[1], device=device).add(0.5).requires_grad_()]
    weight, bias, alpha = vectors
    data = view(x).requires_grad_()
    if groups:
        out = ops.group_norm_prelu(data, groups, weight, bias, 1e-5, alpha)
    else:
        out = ops.batch_norm_prelu(data, None, None, weight, bias, True, 0.1, 1e-5, alpha)
    exact_vectors = [to_float64(t).requires_grad_() for t in vectors]
    exact = compute_reference_norm(view(exact_x), None, None, *exact_vectors, groups)
    # grad_output is zero where the activation branch depends on rounding.
    grad_output = torch.randn_like(tile).add_(tile)
    view(grad_output).masked_fill_(exact.abs() < 1e-4, 0)
    dx, *actual = torch.autograd.grad(out, [data, *vectors], view(grad_output.repeat(repeats, 1)))
    exact_dx, *expected = torch.autograd.grad(
        exact, [exact_x, *exact_vectors], view(to_float64(grad_output))
    )

    def to_rows(tensor):
        return (tensor.mT if groups == 1 else tensor).detach().reshape(-1, WIDTH)

    for end in END_SLICES:
        assert_rounded(to_rows(out)[end], to_rows(exact).repeat(3, 1), 8, ulps=16)
        assert_rounded(to_rows(dx)[end], exact_dx.repeat(3, 1), 32, ulps=16)
    for grad, total in zip(actual, expected, strict=True):
        assert_rounded(grad, total * repeats, x.numel() / len(grad), ulps=64)


def test_ops_with_huge_strides_match_reference(device):
    tile, x = make_tiled_matrix(device)
    column = x[::TILE_ROWS, :5].requires_grad_()
    alpha = torch.full([5], 0.5, device=device, requires_grad=True)
    out = ops.prelu(column, alpha)
    value, _, terms = reference.compute_prelu(
        to_float64(out), to_float64(column), to_float64(alpha)
    )
    assert_rounded(out, value)
    assert_gradient(torch.autograd.grad(out, alpha, out)[0], alpha, terms)
    assert torch.equal(ops.reduce_max(column, [1]), tile[0, :5].max().expand(len(column)))


@pytest.mark.parametrize("shape", [(10**9,), (10**6, 1000), (1000, 4, 250_000)], ids=str)
def test_slope_gradient_over_billion_elements_is_accurate(shape, device):
    alpha = torch.ones(shape[1:2] or 1, device=device, requires_grad=True)
    # Equal terms accumulate rounding errors in one direction, unlike random terms.
    for x in (
        torch.full(shape, -0.1, device=device),
        torch.empty(shape, device=device).uniform_(-1, 0),
    ):
        (actual,) = torch.autograd.grad(ops.prelu(x, alpha), alpha, x)
        exact = sum(
            chunk.double().square().sum([d for d in range(x.dim()) if d != 1])
            for chunk in x.chunk(100)
        )
        error = ((actual - exact).abs() / exact).max().item()
        print(f"\n{shape} on {device}: relative error {error:.1e}")
        assert error < 1e-5
