"""Differential tests against PaddlePaddle itself, on inputs for which it is correct."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.reference import ops
from torch_paddle_ops import functional as F
from torch_paddle_ops import nn

paddle = pytest.importorskip("paddle")
pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def assert_matches_paddle(function, paddle_function, inputs, device, differentiable_count=None):
    torch_inputs = [t.to(device).requires_grad_(t.is_floating_point()) for t in inputs]
    paddle_inputs = [
        paddle.to_tensor(t.detach().numpy(), stop_gradient=not t.is_floating_point())
        for t in inputs
    ]
    out, expected = function(*torch_inputs), paddle_function(*paddle_inputs)
    tolerance = {"rtol": 2e-5, "atol": 2e-5} if out.dtype == torch.float32 else {}
    assert_close(out.cpu(), torch.from_numpy(expected.numpy()), **tolerance)
    if out.requires_grad:
        grad_output = torch.randn(out.shape, dtype=out.dtype)
        actual_grads = torch.autograd.grad(
            out, torch_inputs[:differentiable_count], grad_output.to(device)
        )
        expected_grads = paddle.grad(
            [expected],
            paddle_inputs[:differentiable_count],
            [paddle.to_tensor(grad_output.numpy())],
        )
        assert_close(
            [grad.cpu() for grad in actual_grads],
            [torch.from_numpy(grad.numpy()) for grad in expected_grads],
            **tolerance,
        )


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 7), (2, 5, 3, 4), (2, 3, 2, 3, 5)], ids=str)
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("mode", ["all", "channel", "element"])
def test_prelu_each_mode_matches_paddle(mode, data_format, shape, dtype, device):
    x = torch.randn(shape, dtype=dtype)
    x.flatten()[::5] = 0
    alpha = {
        "all": [1],
        "channel": [shape[1 if data_format == "NCHW" else -1]],
        "element": [1, *shape[1:]],
    }[mode]
    assert_matches_paddle(
        lambda x, a: ops.prelu(x, a, mode, data_format),
        lambda x, a: paddle._C_ops.prelu(x, a, data_format, mode),
        [x, torch.randn(alpha, dtype=dtype)],
        device,
    )


@pytest.mark.parametrize(
    "shapes",
    [[(4, 5)] * 3, [(2, 3, 4), (3, 1), (4,)], [(4,), (2, 3, 4), ()], [(2, 1), (1, 3), (2, 3)]],
    ids=str,
)
def test_lerp_broadcast_shapes_match_paddle(shapes, dtype, device):
    assert_matches_paddle(
        F.lerp,
        paddle.lerp,
        [torch.randn(shape, dtype=dtype) for shape in shapes],
        device,
        differentiable_count=2,
    )


@pytest.mark.parametrize(
    "shapes", [[(4, 5)] * 2, [(2, 3, 4), (3, 1)], [(4,), (2, 3, 4)], [(5,), ()]], ids=str
)
def test_pow_tensor_and_scalar_exponents_match_paddle(shapes, dtype, device):
    x, y = (torch.rand(shape, dtype=dtype) * 2 + 0.1 for shape in shapes)
    assert_matches_paddle(F.pow, paddle.pow, [x, y], device)
    for number in 2, 3, 0.5, -1, 2.25:
        assert_matches_paddle(
            lambda x, n=number: F.pow(x, n), lambda x, n=number: paddle.pow(x, n), [x], device
        )
    integer_dtype = torch.int32 if dtype == torch.float32 else torch.int64
    assert_matches_paddle(
        F.pow,
        paddle.pow,
        [
            torch.randint(-6, 7, shapes[0]).to(integer_dtype),
            torch.randint(9, shapes[1]).to(integer_dtype),
        ],
        device,
    )


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("axis", [None, [], -1, [1, 2], 0, [0, -1]], ids=str)
@pytest.mark.parametrize("keepdim", [False, True])
def test_reductions_with_ties_match_paddle(keepdim, axis, op, dtype, device):
    x_with_ties = (torch.randn(3, 4, 9, dtype=dtype) * 2).round()
    assert_matches_paddle(
        lambda x: getattr(F, op)(x, axis=axis, keepdim=keepdim),
        lambda x: getattr(paddle, op)(x, axis=axis, keepdim=keepdim),
        [x_with_ties],
        device,
    )


def test_prelu_layer_paddle_state_dict_loads(dtype):
    paddle_layer = paddle.nn.Sequential(
        paddle.nn.PReLU(3, 0.1), paddle.nn.PReLU(4, -0.3, data_format="NHWC")
    )
    layer = torch.nn.Sequential(nn.PReLU(3), nn.PReLU(4, data_format="NHWC")).to(dtype)
    layer.load_state_dict({key: value.numpy() for key, value in paddle_layer.state_dict().items()})
    x = torch.randn(2, 3, 5, 4)
    assert_close(layer(x), torch.from_numpy(paddle_layer(paddle.to_tensor(x.numpy())).numpy()))


def test_prelu_layer_bfloat16_paddle_state_dict_loads(dtype):
    paddle_layer, layer = paddle.nn.PReLU(2, -0.375).to(dtype="bfloat16"), nn.PReLU(2, dtype=dtype)
    layer.load_state_dict({key: value.numpy() for key, value in paddle_layer.state_dict().items()})
    assert layer.weight.tolist() == [-0.375] * 2
