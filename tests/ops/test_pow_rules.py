"""pow's promotion, and elementwise_pow_grad."""

import itertools
import math

import torch
from torch.testing import assert_close

from tests.support import reference
from tests.support.reference import FLOATS, assert_kernels_called, ops
from torch_paddle_ops import functional as F

DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]


def test_pow_promotion_matches_torch(device):
    tensors = [
        torch.full(shape, 2, device=device).to(dtype) for dtype in DTYPES for shape in ([], [3])
    ]
    for x, y in itertools.product(tensors, [*tensors, 3, 3.0, True]):
        if torch.result_type(x, y) != torch.bool:
            assert_close(ops.elementwise_pow(x, y), torch.pow(x, y), msg=f"{x!r} ** {y!r}")


def test_pow_with_exponent_beyond_base_dtype_is_exact(device):
    x = torch.tensor([3, -5, 2, 1, -1, 0], dtype=torch.int32, device=device)
    for y in 2**31, 2**40 + 1, -(2**40) - 1, 2**63 - 1:
        assert ops.elementwise_pow(x, y).tolist() == [
            reference.compute_integer_pow(v, y, 32) for v in x.tolist()
        ]


def test_ops_accept_cpu_scalar_on_any_device(device):
    data, scalar = torch.rand(4, device=device) + 0.5, torch.tensor(1.7, requires_grad=True)
    calls = [
        (ops.elementwise_pow, torch.pow, (data, scalar)),
        (ops.elementwise_pow, torch.pow, (scalar, data)),
    ]
    for custom_op, reference_function, args in [
        *calls,
        (ops.lerp, torch.lerp, (data, data * 3, scalar)),
    ]:
        out, expected = custom_op(*args), reference_function(*(t.to(device) for t in args))
        assert_close(out, expected)
        assert_close(
            torch.autograd.grad(out.sum(), scalar), torch.autograd.grad(expected.sum(), scalar)
        )


def test_ops_accept_cpu_scalar_on_device_without_kernels():
    data = torch.ones(4, device="meta")
    for scalar in torch.tensor(1.7), torch.tensor(1.7, requires_grad=True):
        results = [ops.elementwise_pow(data, scalar), ops.elementwise_pow(scalar, data)]
        for out in *results, ops.lerp(data, data, scalar), F.lerp_(data.clone(), data, scalar):
            assert (out.is_meta, out.shape, out.requires_grad) == (True, (4,), scalar.requires_grad)


def test_pow_grad_on_floats_matches_reference(device):
    grad_output, x, y = (
        torch.randn(2, 3, 4, device=device),
        torch.rand(2, 3, 4, device=device),
        torch.randn(3, device=device),
    )
    with assert_kernels_called("elementwise_pow_backward"):
        dx, dy = ops.elementwise_pow_grad(grad_output, x, y, 1)
    _, dx_terms, dy_terms = reference.compute_pow(
        grad_output.double(), x.double(), y.double()[:, None]
    )
    reference.assert_gradient(dx, x, dx_terms, ulps=6)
    reference.assert_gradient(dy, y, dy_terms, (3, 1), ulps=6)
    inputs = [t.double().requires_grad_() for t in (grad_output, x + 0.5, y)]
    assert torch.autograd.gradcheck(
        lambda *args: ops.elementwise_pow_grad(*args, 1), inputs, check_forward_ad=True
    )


def test_pow_grad_on_integers_matches_reference(device):
    bases, exponents, grad_outputs = (
        [[3, -2, 0, 7], [1, 5, -1, 2]],
        [0, 3, 1, 4],
        [[2, -1, 5, 3], [4, 1, -2, 9]],
    )
    for dtype in torch.int32, torch.int64:
        dx, dy = ops.elementwise_pow_grad(
            *(torch.tensor(v, dtype=dtype, device=device) for v in (grad_outputs, bases, exponents))
        )
        rows = [
            list(zip(*row, exponents, strict=True)) for row in zip(grad_outputs, bases, strict=True)
        ]
        assert dx.dtype == dy.dtype == dtype
        assert dx.tolist() == [
            [grad_output * y * x ** (y - 1) if y else 0 for grad_output, x, y in row]
            for row in rows
        ]
        assert dy.tolist() == [
            int(sum(grad_output * x**y * math.log(x) for grad_output, x, y in column if x > 0))
            for column in zip(*rows, strict=True)
        ]
    one, three, power = (torch.tensor([v], device=device) for v in (1, 3, 36))
    assert ops.elementwise_pow_grad(one, three, power)[0].item() == 36 * 3**35
