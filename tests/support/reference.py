"""Float64 references for the ops, with analytic gradients, and assertions that use them."""

import math
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SPECIALS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, math.inf, -math.inf, math.nan]
ops = torch.ops.paddle_ops


class OpRecorder(TorchDispatchMode):
    """Records the names of the operators that reach `__torch_dispatch__`."""

    def __init__(self):
        super().__init__()
        self.names = []

    def has_called(self, kernel):
        return any(name.startswith(f"paddle_ops::{kernel}") for name in self.names)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **(kwargs or {}))


@contextmanager
def assert_kernels_called(*names):
    """Fails unless the block calls each native kernel in `names`."""
    with OpRecorder() as recorder:
        yield recorder
    for name in names:
        assert recorder.has_called(name), recorder.names


def force_decomposition(function):
    """Wraps `function` so that it runs the decomposition, as under compilers and transforms."""

    def run(*args):
        with torch.autograd.forward_ad.dual_level(), OpRecorder() as recorder:
            out = function(*args)
        assert not any("paddle_ops" in name for name in recorder.names)
        return out

    return run


def get_compute_dtype(dtype):
    return torch.float64 if dtype == torch.float64 else torch.float32


def to_float64(tensor, dtype=torch.float64):
    """Rounds `tensor` to the compute dtype of `dtype`, as the kernels may, and returns it in
    float64.
    """
    return tensor.detach().to(get_compute_dtype(dtype)).double()


def assert_rounded(actual, expected, scale=None, ulps=2.0, compute_dtype=None):
    """Checks that `actual` is `expected` rounded once, within `ulps` of `scale`."""
    assert actual.shape == expected.shape
    output_info, compute_info = (
        torch.finfo(actual.dtype),
        torch.finfo(compute_dtype or get_compute_dtype(actual.dtype)),
    )
    scale = expected.abs() if scale is None else scale
    compute_tolerance = ulps * compute_info.eps * (scale + compute_info.smallest_normal)
    tolerance = (
        output_info.eps / 2 * expected.abs().clamp(min=output_info.smallest_normal)
        + compute_tolerance
    )
    value = actual.detach().double()
    overflows = (
        value.isinf()
        & (value.sign() == expected.sign())
        & (expected.abs() + compute_tolerance >= output_info.max)
    )
    is_close = ((value - expected).abs() <= tolerance) & expected.isfinite()
    is_correct = is_close | (value == expected) | overflows | (value.isnan() & expected.isnan())
    assert is_correct.all(), (
        f"actual {value[~is_correct][:4]}, expected {expected[~is_correct][:4]}; "
        f"{(~is_correct).sum()} mismatches"
    )


def assert_gradient(actual, operand, terms, shape=None, ulps=2.0, compute_dtype=None):
    """`terms` are the unreduced contributions. `shape` is the operand's shape, aligned with
    `terms`.
    """
    assert (actual.shape, actual.dtype) == (operand.shape, operand.dtype)
    shape = operand.shape if shape is None else shape
    total, scale = (t.sum_to_size(shape).reshape(operand.shape) for t in (terms, terms.abs()))
    count = terms.numel() // max(operand.numel(), 1)
    assert_rounded(actual, total, scale, ulps + 2 * math.log2(max(count, 1)), compute_dtype)


def assert_same(actual, expected):
    """Checks for equality, with NaN equal to NaN and zeros of the same sign."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() & ~actual.isnan(), expected.signbit() & ~expected.isnan())


def compute_prelu(grad_output, x, alpha):
    """Like the other references, returns the output, then the unreduced terms of each gradient."""
    positive = x > 0
    return (
        torch.where(positive, x, alpha * x),
        torch.where(positive, grad_output, alpha * grad_output),
        torch.where(positive, 0, grad_output * x),
    )


def compute_lerp(grad_output, x, y, w):
    difference = y - x
    finite_result = torch.where(w.abs() < 0.5, x + w * difference, y - difference * (1 - w))
    non_finite_result = torch.where(w == 1, 0, (1 - w) * x) + torch.where(w == 0, 0, w * y)
    return (
        torch.where(difference.isfinite(), finite_result, non_finite_result),
        grad_output * (1 - w),
        grad_output * w,
        grad_output * difference,
    )


def compute_c99_pow(x, y):
    """Full-size operands avoid the fast paths of torch.pow, which deviate from C99."""
    x, y = torch.broadcast_tensors(x, y)
    padding = x.new_ones(2)
    return torch.pow(torch.cat([x.flatten(), padding]), torch.cat([y.flatten(), padding]))[
        :-2
    ].view(x.shape)


def compute_pow(grad_output, x, y):
    out = compute_c99_pow(x, y)
    dx = torch.where(y == 0, 0, grad_output * (y * compute_c99_pow(x, y - 1)))
    return out, dx, torch.where((x == 0) & (y >= 0), 0, grad_output * (out * x.log()))


def compute_integer_pow(x, y, bits):
    if y < 0:
        return x ** (y % 2) if x in (1, -1) else 0
    wrapped = pow(x, y, 2**bits)
    return wrapped - 2**bits if wrapped >= 2 ** (bits - 1) else wrapped


def make_grid(*values, dtype, device):
    """Returns the Cartesian product of the lists in `values`, as flat tensors."""
    axes = [torch.tensor(v, dtype=torch.float64, device=device).to(dtype) for v in values]
    return [t.flatten().clone() for t in torch.meshgrid(*axes, indexing="ij")]
