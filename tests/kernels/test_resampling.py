"""The resampling kernels in every dtype and layout, against float64."""

import pytest
import torch
from torch import fx
from torch.nn import functional as F

from tests.support.cases import make_seeded_rng, randomize_layout
from tests.support.reference import FLOATS, assert_kernels_called, assert_rounded
from tests.support.resampling import draw_resampling
from torch_paddle_ops.graph.patterns.resampling import RESAMPLING, make_plan
from torch_paddle_ops.ops.resampling import apply_with_grad


def make_node(function, x, out):
    graph = fx.Graph()
    node = graph.call_function(function.func, (graph.placeholder("x"),), function.keywords)
    node.args[0].meta["example_value"], node.meta["example_value"] = x, out
    return node


@pytest.mark.parametrize("seed", range(150))
def test_resampling_matches_float64(seed, device):
    rng = make_seeded_rng(seed)
    function, sizes = draw_resampling(rng)
    dtypes = [each for each in FLOATS if device == "cpu" or each != torch.float64]
    dtype, shape = rng.choice(dtypes), [rng.choice([1, 2, 5]), rng.choice([2, 5, 8, 16]), *sizes]
    output_dtype = dtype
    if function.func is F.interpolate and dtype != torch.float64 and rng.random() < 0.5:
        output_dtype = torch.bfloat16 if dtype == torch.float32 else torch.float32

    def draw_tensor(shape, dtype):
        values = torch.randn(shape).to(device, dtype)
        is_last = rng.random() < 0.6
        return (
            values.movedim(1, -1).contiguous().movedim(-1, 1)
            if is_last
            else randomize_layout(rng, values)
        )

    x = draw_tensor(shape, dtype).requires_grad_()
    exact = x.detach().cpu().double().contiguous().requires_grad_()
    expected = function(exact)
    match = RESAMPLING.match_node(make_node(function, x, expected.to(dtype)), None)
    grad = draw_tensor(expected.shape, output_dtype)
    with assert_kernels_called(""):
        out = apply_with_grad(make_plan(match, output_dtype), x)
        (grad_x,) = torch.autograd.grad(out, x, grad)
    assert (out.dtype, grad_x.dtype) == (output_dtype, dtype)
    assert_rounded(out.cpu(), expected.detach(), exact.detach().abs().max(), 8)
    grad = grad.cpu().double().contiguous()
    expected_grad, scale = (
        torch.autograd.grad(expected, exact, each, retain_graph=True)[0]
        for each in (grad, grad.abs())
    )
    assert_rounded(grad_x.cpu(), expected_grad, scale, 16)
