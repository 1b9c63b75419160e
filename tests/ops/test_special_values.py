"""Zeros, infinities, NaN, and inputs that other libraries get wrong, on every dispatch path."""

import math
from functools import partial

import pytest
import torch

from tests.support import reference
from tests.support.reference import (
    FLOATS,
    SPECIALS,
    assert_kernels_called,
    assert_rounded,
    assert_same,
    force_decomposition,
    make_grid,
    ops,
    to_float64,
)


class WithCreateGraph(partial):
    """Calls the forward kernel. Backward uses create_graph=True, and so runs the decomposition."""


def wrap_in_vmap(function):
    def run(*args):
        dims = tuple(0 if isinstance(a, torch.Tensor) else None for a in args)
        batch = [a[None] if isinstance(a, torch.Tensor) else a for a in args]
        return torch.vmap(function, dims)(*batch)[0]

    return run


DISPATCH_PATHS = {
    "kernel": lambda f: f,
    "create_graph": WithCreateGraph,
    "decomposition": force_decomposition,
    "vmap": wrap_in_vmap,
    "inductor": lambda f: torch.compile(f, fullgraph=True),
}


@pytest.fixture(params=DISPATCH_PATHS)
def dispatch_path(request):
    torch.compiler.reset()
    return DISPATCH_PATHS[request.param]


def run_forward_and_backward(function, operands, grad_output=None):
    operands = [t.clone().requires_grad_() for t in operands]
    out = function(*operands)
    grad_output = torch.full_like(out, 2) if grad_output is None else grad_output
    return out, *torch.autograd.grad(
        out, operands, grad_output, create_graph=isinstance(function, WithCreateGraph)
    )


def assert_zero_signs(actual, exact):
    zeros = exact == 0
    assert torch.equal(actual.signbit()[zeros], exact.signbit()[zeros])


each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str
)


@each_dtype
def test_prelu_with_special_values_matches_reference(dispatch_path, dtype, device):
    x, alpha, grad_output = make_grid(SPECIALS, SPECIALS, [2, math.inf], dtype=dtype, device=device)
    actual = run_forward_and_backward(
        dispatch_path(lambda x, a: ops.prelu(x[None], a)[0]), [x, alpha], grad_output
    )
    expected = reference.compute_prelu(to_float64(grad_output), to_float64(x), to_float64(alpha))
    for value, exact in zip(actual, expected, strict=True):
        assert_rounded(value, exact)
    assert_zero_signs(actual[0], expected[0])


@each_dtype
def test_lerp_with_special_values_matches_reference(dispatch_path, dtype, device):
    x, y, w = make_grid(
        SPECIALS, SPECIALS, [0, 1, 0.25, 0.5, 0.75, -1, 2], dtype=dtype, device=device
    )
    out, dx, dy, dw = run_forward_and_backward(
        dispatch_path(lambda *args: ops.lerp(*args)), [x, y, w]
    )
    for value, exact in zip(
        (out, dx, dy, dw),
        reference.compute_lerp(
            torch.full_like(to_float64(x), 2), to_float64(x), to_float64(y), to_float64(w)
        ),
        strict=True,
    ):
        assert_rounded(value, exact)


EXPONENTS = [*SPECIALS, 1.5, 4.0, 2.5, -2.5, 2.0**24, 2.0**60]


@each_dtype
def test_pow_with_special_values_matches_reference(dispatch_path, dtype, device):
    x, y = make_grid(SPECIALS, EXPONENTS, dtype=dtype, device=device)
    out = dispatch_path(lambda x, y: ops.elementwise_pow(x, y))(x, y)
    assert_rounded(
        out,
        reference.compute_c99_pow(to_float64(x), to_float64(y)),
        ulps=4 if dtype.itemsize > 2 else 512,
    )
    assert_zero_signs(out, reference.compute_c99_pow(to_float64(x), to_float64(y)))

    x, y = make_grid(
        SPECIALS, [v for v in EXPONENTS if not abs(v) > 100], dtype=dtype, device=device
    )
    actual = run_forward_and_backward(dispatch_path(lambda x, y: ops.elementwise_pow(x, y)), [x, y])
    for value, exact in zip(
        actual,
        reference.compute_pow(torch.full_like(to_float64(x), 2), to_float64(x), to_float64(y)),
        strict=True,
    ):
        assert_rounded(value, exact, ulps=8 if dtype.itemsize > 2 else 512)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ["kernel", "create_graph", "decomposition"])
def test_pow_with_scalar_exponent_matches_reference(name, dtype, device):
    (x,) = make_grid(SPECIALS, dtype=dtype, device=device)
    for y in [v for v in EXPONENTS if not 100 < abs(v) < math.inf] + [2, 3, -1]:
        exponent = torch.tensor(y, dtype=dtype, device=device)
        exact, dx, _ = reference.compute_pow(
            torch.full_like(to_float64(x), 2), to_float64(x), to_float64(exponent)
        )
        for exponent_argument in y, exponent:
            actual = run_forward_and_backward(
                DISPATCH_PATHS[name](
                    lambda x, exponent_argument=exponent_argument: ops.elementwise_pow(
                        x, exponent_argument
                    )
                ),
                [x],
            )
            assert_rounded(actual[0], exact, ulps=4 if dtype.itemsize > 2 else 512)
            assert_zero_signs(actual[0], exact)
            assert_rounded(actual[1], dx, ulps=8 if dtype.itemsize > 2 else 512)


def test_pow_roots_under_inductor_match_c99(device):
    (x,) = make_grid(SPECIALS, dtype=torch.float32, device=device)
    actual = torch.compile(
        lambda x: [ops.elementwise_pow(x, y) for y in (0.5, -0.5)], fullgraph=True
    )(x)
    for out, y in zip(actual, (0.5, -0.5), strict=True):
        exact = reference.compute_c99_pow(to_float64(x), to_float64(x.new_tensor(y)))
        assert_rounded(out, exact, ulps=4)
        assert_zero_signs(out, exact)


def test_ops_on_known_edge_cases_are_correct(dispatch_path, device):
    def make_tensor(value, dtype=torch.float32, grad=False):
        return torch.tensor(value, dtype=dtype, device=device, requires_grad=grad)

    def call_op(op, *args):
        torch.compiler.reset()
        return dispatch_path(lambda *args: op(*args))(*args)

    def compute_gradients(op, args, grad_output):
        out = call_op(op, *args)
        grad_inputs = [a for a in args if isinstance(a, torch.Tensor) and a.requires_grad]
        actual = torch.autograd.grad(
            out,
            grad_inputs,
            make_tensor(grad_output, out.dtype),
            create_graph=dispatch_path is WithCreateGraph,
        )
        return [grad.tolist() for grad in actual]

    float16, bfloat16 = torch.float16, torch.bfloat16
    assert compute_gradients(
        ops.prelu, [make_tensor([-300.0], float16), make_tensor([0.25], grad=True)], [300.0]
    ) == [[-90000.0]]
    assert_same(
        call_op(ops.prelu, make_tensor([-2.0], bfloat16), make_tensor([0.25])),
        make_tensor([-0.5], bfloat16),
    )
    assert call_op(ops.lerp, make_tensor([1e8]), make_tensor([1.0]), 1.0).item() == 1
    assert_same(
        call_op(
            ops.lerp,
            make_tensor([1000.0], bfloat16),
            make_tensor([0.0], bfloat16),
            make_tensor(0.999),
        ),
        make_tensor([1.0], bfloat16),
    )
    assert_same(
        call_op(ops.lerp, make_tensor([1.0]), make_tensor([2.0], bfloat16), 0.001),
        make_tensor([1.001]),
    )
    assert call_op(ops.lerp, make_tensor([-3e38]), make_tensor([3e38]), 0.5).item() == 0
    assert (
        call_op(
            ops.elementwise_pow, make_tensor([3], torch.int64), make_tensor([39], torch.int64)
        ).item()
        == 4052555153018976267
    )
    assert call_op(ops.elementwise_pow, make_tensor([2, 1, -1, 0], torch.int32), -1).tolist() == [
        0,
        1,
        -1,
        0,
    ]
    assert_same(
        call_op(ops.elementwise_pow, make_tensor([4, 9], torch.int64), 0.5), make_tensor([2.0, 3.0])
    )

    args = [make_tensor([[1.0, 2.0], [3.0, 4.0]], grad=True), make_tensor([2.0, 3.0], grad=True), 0]
    dx, dy = compute_gradients(ops.elementwise_pow, args, [[1.0, 1.0], [1.0, 1.0]])
    assert [*dx[0], *dx[1]] == pytest.approx([2, 4, 27, 48])
    assert dy == pytest.approx([4 * math.log(2), 27 * math.log(3) + 64 * math.log(4)])
    assert compute_gradients(
        ops.elementwise_pow, [make_tensor([0.001], float16, True), -1], [0.001]
    ) == [[-999.5]]
    (dx,) = compute_gradients(
        ops.elementwise_pow,
        [make_tensor([1e-30, 0, 1e20], grad=True), make_tensor([2.0, 1.0, 2.0])],
        [1.0] * 3,
    )
    assert dx == pytest.approx([2e-30, 1, 2e20], rel=1e-6, abs=0)

    x = torch.arange(32.0, device=device).view(2, 2, 2, 2, 2).requires_grad_()
    for axes in [3, 4], [0, 2]:
        (dx,) = torch.autograd.grad(call_op(ops.reduce_max, x, axes).sum(), x)
        assert torch.equal(dx, (x == x.amax(axes, keepdim=True)).float())


def test_inplace_lerp_from_nan_rounds_y(device):
    x = torch.full([3], math.nan, dtype=torch.bfloat16, device=device)
    ops.lerp_(x, torch.tensor([-1.37890625, 1.2002, 1.87109375], device=device).half(), 1)
    assert x.tolist() == [-1.375, 1.203125, 1.875]


@pytest.mark.parametrize("name", ["kernel", "decomposition"])
def test_lerp_at_weights_0_and_1_is_exact(name, device):
    lerp = DISPATCH_PATHS[name](ops.lerp)
    for dtype in FLOATS:
        x, y = (torch.randn(999, device=device).mul(scale).to(dtype) for scale in (1000, 0.001))
        with assert_kernels_called(*["lerp_forward"] * (name == "kernel")):
            assert torch.equal(lerp(x, y, 0), x)
            assert torch.equal(lerp(x, y, torch.ones_like(x)), y)


@pytest.mark.parametrize("name", ["kernel", "create_graph", "decomposition", "vmap"])
def test_prelu_and_lerp_with_half_inputs_compute_in_float32(name, device):
    x, y = (torch.tensor([v], dtype=torch.float16, device=device) for v in (-60000, 60000))
    parameter, grad_output = torch.tensor([0.2501], device=device), torch.full_like(x, 500)
    for op, reference_function, operands in (
        (ops.prelu, reference.compute_prelu, [x / 120, parameter]),
        (ops.lerp, reference.compute_lerp, [x, y, parameter]),
    ):
        actual = run_forward_and_backward(DISPATCH_PATHS[name](op), operands, grad_output)
        for value, exact in zip(
            actual, reference_function(*map(to_float64, (grad_output, *operands))), strict=True
        ):
            assert_rounded(value, exact)
