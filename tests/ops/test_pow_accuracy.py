"""pow's error in ulps over the whole range. Run with -s to see the measured maxima."""

import math

import mpmath
import pytest
import torch

from tests.support import reference
from tests.support.reference import assert_kernels_called, ops

FAST_PATH_EXPONENTS = [0, 1, 2, 3, 4, 0.5, 1.5, -0.5, -1, -2]


def compute_ulp_error(actual, exact):
    """`exact` is float64. An infinite result is correct if `exact` overflows the dtype."""
    info = torch.finfo(actual.dtype)
    spacing = (
        torch.exp2(exact.abs().clamp(info.smallest_normal, info.max).log2().floor()) * info.eps
    )
    overflow_limit = info.max + info.eps * 2.0 ** math.floor(math.log2(info.max))
    error = (
        actual.double().clamp(-overflow_limit, overflow_limit)
        - exact.clamp(-overflow_limit, overflow_limit)
    ).abs() / spacing
    return torch.where(actual.isnan() & exact.isnan(), 0, error.nan_to_num(math.inf))


def draw_hard_operands(count, dtype, device):
    """Draws bases from the full range and near 1, sqrt(1/2) and sqrt(2). Results span the range."""
    info = torch.finfo(dtype)
    min_exponent, max_exponent = math.log2(info.smallest_normal * info.eps), math.log2(info.max)

    def draw_uniform(low, high):
        return torch.rand(count // 5, dtype=torch.float64, device=device) * (high - low) + low

    near_one = 1 + torch.exp2(draw_uniform(math.log2(info.eps), -1)) * draw_uniform(-1, 1).sign()
    base_ranges = [
        torch.exp2(draw_uniform(min_exponent, max_exponent)),
        near_one,
        draw_uniform(0.68, 0.74),
        draw_uniform(1.36, 1.46),
        draw_uniform(0, 4),
    ]
    x = torch.cat(base_ranges).to(dtype)
    target = torch.cat([draw_uniform(min_exponent - 2, max_exponent + 2) for _ in base_ranges])
    y = (target / x.double().log2()).to(dtype)
    negative = torch.rand(x.shape, device=device) < 0.002  # rare, so that both code paths run
    return torch.where(negative, -x, x), torch.where(negative, y.round(), y)


def test_pow_in_float32_is_within_4_ulps(device, request):
    max_error = 0
    for _ in range(request.config.getoption("--cases") // 100 * (1 if device == "cpu" else 50) + 1):
        x, y = draw_hard_operands(10**6, torch.float32, device)
        with assert_kernels_called("elementwise_pow_forward"):
            out = ops.elementwise_pow(x, y)
        max_error = max(
            max_error,
            compute_ulp_error(out, reference.compute_c99_pow(x.double(), y.double())).max().item(),
        )
    max_fast_path_error = max(
        compute_ulp_error(
            ops.elementwise_pow(x, n),
            reference.compute_c99_pow(x.double(), x.new_tensor(n).double()),
        )
        .max()
        .item()
        for n in FAST_PATH_EXPONENTS
    )
    print(f"\nfloat32 on {device}: {max_error:.2f} ulp, fast paths {max_fast_path_error:.2f}")
    assert max(max_error, max_fast_path_error) <= 4


def compute_mpmath_ulp_error(actual, x, y):
    with mpmath.workprec(120):
        exact = mpmath.power(x, y)
        if isinstance(exact, mpmath.mpc):
            return 0 if math.isnan(actual) else math.inf
        overflow_limit = mpmath.mpf(2) ** 1024
        actual, exact = (
            max(-overflow_limit, min(overflow_limit, mpmath.mpf(v))) if v == v else mpmath.inf
            for v in (actual, exact)
        )
        exponent = max(-1022, min(1023, mpmath.frexp(exact)[1] - 1)) if exact else -1022
        return float(abs(actual - exact) / mpmath.mpf(2) ** (exponent - 52))


def test_pow_in_float64_is_within_4_ulps(device, request):
    x, y = draw_hard_operands(request.config.getoption("--cases") * 100, torch.float64, device)
    x, y = x[y.isfinite() & (x != 0)], y[y.isfinite() & (x != 0)]
    max_error = max(
        map(compute_mpmath_ulp_error, ops.elementwise_pow(x, y).tolist(), x.tolist(), y.tolist())
    )
    x = x[::20]
    max_fast_path_error = max(
        max(
            map(
                compute_mpmath_ulp_error,
                ops.elementwise_pow(x, n).tolist(),
                x.tolist(),
                [n] * len(x),
            )
        )
        for n in FAST_PATH_EXPONENTS
    )
    print(f"\nfloat64 on {device}: {max_error:.2f} ulp, fast paths {max_fast_path_error:.2f}")
    assert max(max_error, max_fast_path_error) <= 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_pow_for_every_half_base_is_within_1_ulp(dtype, device):
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    pairs = [
        draw_hard_operands(10**6, dtype, device),
        *((x, x[torch.randperm(2**16)]) for _ in range(20)),
    ]
    pairs += [(x, y) for y in [*FAST_PATH_EXPONENTS, 2.2, -7, 1 / 3, 100.5, 1000, -9000.25]]

    def to_exponent_tensor(y):
        return (
            y if isinstance(y, torch.Tensor) else torch.tensor(float(y), device=device)
        ).double()

    max_error = max(
        compute_ulp_error(
            ops.elementwise_pow(x, y), reference.compute_c99_pow(x.double(), to_exponent_tensor(y))
        )
        .max()
        .item()
        for x, y in pairs
    )
    print(f"\n{dtype} on {device}: {max_error:.2f} ulp")
    assert max_error <= 1


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
def test_pow_with_special_values_in_adjacent_lanes_is_bitwise_unchanged(dtype, device):
    x, y = draw_hard_operands(20_000, dtype, device)
    x, x_with_zeros = x.abs(), x.abs()
    x_with_zeros[::2] = 0
    for a, b in zip(
        *(
            (ops.elementwise_pow(v, y), *ops.elementwise_pow_grad(y, v, y))
            for v in (x, x_with_zeros)
        ),
        strict=True,
    ):
        reference.assert_same(a[1::2], b[1::2])
