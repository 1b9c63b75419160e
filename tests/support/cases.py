"""Random cases for every op, each checked forward and backward against float64."""

import math
import random

import torch
from hypothesis import strategies as st

from tests.support import reference
from tests.support.reference import (
    FLOATS,
    SPECIALS,
    assert_gradient,
    assert_rounded,
    get_compute_dtype,
    ops,
    to_float64,
)
from torch_paddle_ops import nn

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 45, 49, 64, 100, 129, 256, 515, 1000]
SIZES += [4099, 8192, 40001]
REDUCERS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
SEEDS = st.integers(0, 2**32)


def make_seeded_rng(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def draw_shape(rng, min_rank=0):
    remaining_size = rng.choice(
        [60, 600, 600, 6000, 6000, 60_000, 400_000] if rng.random() < 0.3 else [60, 600, 6000]
    )
    shape = []
    for _ in range(rng.choice([r for r in (0, 1, 2, 2, 3, 3, 4, 4, 5, 8) if r >= min_rank])):
        shape.append(rng.choice([n for n in SIZES if n <= remaining_size]))
        remaining_size //= shape[-1]
    rng.shuffle(shape)
    if shape and rng.random() < 0.02:
        shape[rng.randrange(len(shape))] = 0
    return shape


def draw_broadcast(rng, shape, probability):
    if rng.random() > probability:
        return shape
    return [n if rng.random() < 0.5 else 1 for n in shape][
        rng.choice([0, rng.randint(0, len(shape))]) :
    ]


def randomize_layout(rng, values, may_expand=True):
    """Returns `values`, a copy with random strides and offset, or an expanded slice of a copy."""
    if rng.random() < 0.5:
        return values
    rank = values.dim()
    order = rng.sample(range(rank), rank) if rng.random() < 0.5 else list(range(rank))
    strides, extent = [0] * rank, rng.choice([1, 1, 1, 1, 2])
    padded_axis = rng.choice([None, None, *order])
    for axis in reversed(order):
        strides[axis] = extent
        extent *= max(values.shape[axis], 1) + (rng.choice([1, 8]) if axis == padded_axis else 0)
    offset = rng.choice([0, 0, 1, 3, 8])
    fill_value = math.nan if values.is_floating_point() else 77
    view = (
        values.new_full((offset + extent,), fill_value)
        .as_strided(values.shape, strides, offset)
        .copy_(values)
    )
    if may_expand and rank and values.numel() and rng.random() < 0.15:
        return view.narrow(rng.randrange(rank), 0, 1).expand(values.shape)
    return view


def draw_tensor(
    rng, shape, dtype, device, has_special_values=False, positive=False, may_expand=True
):
    values = torch.rand(shape, dtype=torch.float64, device=device) * 2 + 0.25
    values = values if positive else torch.randn_like(values)
    if has_special_values:
        special_values = torch.tensor(SPECIALS, dtype=torch.float64, device=device)
        values = torch.where(
            torch.rand_like(values) < 0.2,
            special_values[torch.randint(len(special_values), shape)],
            values,
        )
    return randomize_layout(rng, values.to(dtype), may_expand)


def draw_dtype(rng, data_dtype):
    return rng.choice(
        [data_dtype, data_dtype, data_dtype, torch.float32, torch.float32, rng.choice(FLOATS)]
    )


def run_forward_and_backward(rng, function, operands):
    """Returns the output, grad_output, and the gradients of a random subset of `operands`."""
    grad_indices = [k for k in range(len(operands)) if rng.random() < 0.8]
    for k in grad_indices:
        operands[k].requires_grad_()
    out = function(*operands)
    grad_output = draw_tensor(rng, out.shape, out.dtype, out.device)
    gradients = (
        torch.autograd.grad(out, [operands[k] for k in grad_indices], grad_output)
        if grad_indices
        else ()
    )
    return out, to_float64(grad_output), dict(zip(grad_indices, gradients, strict=True))


def assert_memory_format(out, x):
    if x.shape == out.shape and x.numel() and x.permute(x.dim_order()).is_contiguous():
        assert all(
            n == 1 or a == b for n, a, b in zip(x.shape, out.stride(), x.stride(), strict=True)
        )


def check_prelu(rng, device, shape=None):
    shape = draw_shape(rng) if shape is None else shape
    rank, dtype, has_special_values = len(shape), rng.choice(FLOATS), rng.random() < 0.2
    mode = rng.choice(
        ["all", "element", "channel", "channel"][: 1 if rank == 0 else 2 if rank == 1 else 4]
    )
    data_format = rng.choice(["NCHW", "NHWC"])
    channel_shape = [
        n if d == (1 if data_format == "NCHW" else rank - 1) else 1 for d, n in enumerate(shape)
    ]
    aligned_shape = {"all": [], "channel": channel_shape, "element": shape[1:]}[mode]
    alpha_shape = {
        "all": [1],
        "channel": rng.choice([channel_shape, [math.prod(channel_shape)]]),
        "element": aligned_shape,
    }[mode]
    operands = [
        draw_tensor(rng, shape, dtype, device, has_special_values),
        draw_tensor(rng, alpha_shape, draw_dtype(rng, dtype), device, has_special_values),
    ]
    if rank >= 2 and rng.random() < 0.4:
        operands.append(
            draw_tensor(rng, [math.prod(channel_shape)], draw_dtype(rng, dtype), device)
        )

    out, grad_output, gradients = run_forward_and_backward(
        rng, lambda x, a, b=None: ops.prelu(x, a, mode, data_format, b), operands
    )
    x, alpha, *bias = (to_float64(t, dtype) for t in operands)
    value, dx, dalpha = reference.compute_prelu(
        grad_output, x + bias[0].view(channel_shape) if bias else x, alpha.reshape(aligned_shape)
    )
    assert out.dtype == dtype
    assert_rounded(out, value)
    assert_memory_format(out, operands[0])
    for k, actual in gradients.items():
        assert_gradient(
            actual,
            operands[k],
            (dx, dalpha, dx)[k],
            (shape, aligned_shape, channel_shape)[k],
            compute_dtype=get_compute_dtype(dtype),
        )


def check_prelu_in_place(rng, device, shape=None):
    shape = draw_shape(rng, 2) if shape is None else shape
    dtype, channels = rng.choice(FLOATS), rng.choice([1, shape[1]])
    layer = nn.PReLU(channels, device=device, inplace=True)
    with torch.no_grad():
        layer.weight.normal_().mul_(
            torch.tensor([1, 1, 1e-6, 0], device=device)[torch.randint(4, [channels])]
        )
    leaf = draw_tensor(rng, shape, dtype, device).requires_grad_()
    x = randomize_layout(rng, leaf.clone(), may_expand=False)
    out = layer(x)
    assert out is x
    grad_output = draw_tensor(rng, shape, dtype, device)
    dx, dalpha = torch.autograd.grad(out, [leaf, layer.weight], grad_output)

    aligned_shape = [channels] + [1] * (len(shape) - 2)
    value, dx_terms, dalpha_terms = reference.compute_prelu(
        to_float64(grad_output), to_float64(leaf), to_float64(layer.weight).view(aligned_shape)
    )
    eps = torch.finfo(get_compute_dtype(dtype)).eps
    assert_rounded(out, value, value.abs() + 2.0**-60 / eps * to_float64(leaf).abs())
    assert_rounded(dx, dx_terms)
    output_rounding_ulps = 0 if dtype == torch.float16 else torch.finfo(dtype).eps / 2 / eps
    assert_gradient(
        dalpha,
        layer.weight,
        dalpha_terms,
        aligned_shape,
        3 + output_rounding_ulps,
        get_compute_dtype(dtype),
    )


def check_lerp(rng, device, shape=None):
    shape = draw_shape(rng) if shape is None else shape
    dtype, has_special_values, in_place = (
        rng.choice(FLOATS),
        rng.random() < 0.2,
        rng.random() < 0.25,
    )
    number = rng.choice([0, 1, 0.999, rng.uniform(-1, 2)]) if rng.random() < 0.2 else None
    operands = [
        draw_tensor(
            rng,
            draw_broadcast(rng, shape, 0 if in_place else 0.2),
            dtype,
            device,
            has_special_values,
        ),
        draw_tensor(
            rng,
            draw_broadcast(rng, shape, 0.2),
            rng.choice([dtype, dtype, draw_dtype(rng, dtype)]),
            device,
            has_special_values,
        ),
    ]
    if number is None:
        operands.append(
            draw_tensor(rng, draw_broadcast(rng, shape, 0.8), draw_dtype(rng, dtype), device)
        )

    def lerp(x, y, w=number):
        if not in_place:
            return ops.lerp(x, y, w)
        x = randomize_layout(rng, x.clone(), may_expand=False)
        ops.lerp_(x, y, w)
        return x

    out, grad_output, gradients = run_forward_and_backward(rng, lerp, operands)
    promoted = torch.promote_types(dtype, operands[1].dtype)
    weight = (
        operands[2] if number is None else torch.tensor(number, dtype=torch.float64, device=device)
    )
    x, y, w = (to_float64(t, promoted) for t in (*operands[:2], weight))
    value, *terms = reference.compute_lerp(grad_output, x, y, w)
    assert out.dtype == (dtype if in_place else promoted)
    # A non-finite operand with factor 0 does not affect the result.
    finite_x, finite_y = (t.abs().nan_to_num(0, 0) for t in (x, y))
    assert_rounded(out, value, (finite_x + finite_y) * (1 + w.abs()))
    if not in_place:
        assert_memory_format(out, operands[0])
    for k, actual in gradients.items():
        # torch casts a half tensor to and from float64 through float32.
        assert_gradient(
            actual,
            operands[k],
            terms[k],
            compute_dtype=get_compute_dtype(promoted) if actual.dtype.itemsize > 2 else None,
        )


def get_pow_ulps(dtype):
    """Half dtypes use an approximate logarithm. In float64, the reference itself rounds y - 1."""
    return {torch.float32: 6, torch.float64: 32}.get(dtype, 512)


def check_pow(rng, device, shape=None):
    shape = draw_shape(rng) if shape is None else shape
    dtype, has_special_values = rng.choice(FLOATS), rng.random() < 0.25
    number = (
        rng.choice([0, 1, 2, 3, 4, 5, 0.5, -0.5, 1.5, -1, -2, -3, 2.2])
        if rng.random() < 0.3
        else None
    )
    shapes, axis = (
        [
            draw_broadcast(rng, shape, 0.2),
            [] if number is not None else draw_broadcast(rng, shape, 0.8),
        ],
        -1,
    )
    aligned_shapes = list(shapes)
    if number is None and rng.random() < 0.3:
        axis, low_rank_index = rng.randint(0, len(shape)), rng.choice([0, 1, 1])
        subshape = shape[axis : rng.randint(axis, len(shape))]
        shapes, aligned_shapes = [shape, shape], [shape, shape]
        shapes[low_rank_index], aligned_shapes[low_rank_index] = (
            subshape,
            subshape + [1] * (len(shape) - axis - len(subshape)),
        )
    operands = [
        draw_tensor(
            rng, shapes[0], dtype, device, has_special_values, positive=not has_special_values
        )
    ]
    if number is None:
        operands.append(
            draw_tensor(rng, shapes[1], draw_dtype(rng, dtype), device, has_special_values)
        )

    out, grad_output, gradients = run_forward_and_backward(
        rng, lambda x, y=number: ops.elementwise_pow(x, y, axis), operands
    )
    assert out.dtype == torch.result_type(operands[0], operands[1] if number is None else number)
    exponent = (
        operands[1] if number is None else torch.tensor(number, dtype=torch.float64, device=device)
    )
    x, y = (
        to_float64(t, out.dtype).reshape(s)
        for t, s in zip((operands[0], exponent), aligned_shapes, strict=True)
    )
    value, *terms = reference.compute_pow(grad_output, x, y)
    ulps = get_pow_ulps(out.dtype)
    assert_rounded(out, value, ulps=4 if out.dtype.itemsize > 2 else ulps)
    for k, actual in gradients.items():
        compute_dtype = get_compute_dtype(out.dtype) if actual.dtype.itemsize > 2 else None
        assert_gradient(actual, operands[k], terms[k], aligned_shapes[k], ulps, compute_dtype)


def check_integer_pow(rng, device):
    shape = [min(n, 5) for n in draw_shape(rng)[:3]] + [rng.randint(1, 20)]
    dtype = rng.choice(
        [torch.int32, torch.int64, torch.int32, torch.int64, torch.int16, torch.int8]
    )
    max_value = torch.iinfo(dtype).max
    x, y = (
        randomize_layout(
            rng,
            torch.randint(-limit, limit, draw_broadcast(rng, shape, probability), device=device).to(
                dtype
            ),
        )
        for limit, probability in (
            (rng.choice([4, max_value]), 0.2),
            (rng.choice([70, max_value]), 0.6),
        )
    )
    number = rng.randint(-3, 70) if rng.random() < 0.3 else None
    out = ops.elementwise_pow(x, y if number is None else number)
    x, y = torch.broadcast_tensors(x, y if number is None else x.new_tensor(number))
    pairs = zip(x.flatten().tolist(), y.flatten().tolist(), strict=True)
    assert (out.dtype, out.shape) == (dtype, x.shape)
    assert out.flatten().tolist() == [
        reference.compute_integer_pow(a, b, 8 * dtype.itemsize) for a, b in pairs
    ]


def assert_reduction(op, x, axes, keepdim=False, make_grad_output=None):
    """Checks one reduction, and its gradient if `x` requires one."""
    out = getattr(ops, f"reduce_{op}")(x, axes, keepdim)
    if not x.is_floating_point():
        expected = REDUCERS[op](x.cpu(), axes or [], keepdim)
        assert out.dtype == expected.dtype
        assert torch.equal(out.cpu(), expected)
        return
    exact_x = to_float64(x).requires_grad_()
    exact = REDUCERS[op](exact_x, axes or [], keepdim)
    assert out.dtype == x.dtype
    if op in ("max", "min"):
        torch.testing.assert_close(out.double(), exact, rtol=0, atol=0, equal_nan=True)
    else:
        assert_rounded(
            out, exact.detach(), REDUCERS[op](exact_x.detach().abs(), axes or [], keepdim), ulps=8
        )
    if x.requires_grad:
        grad_output = torch.randn_like(out) if make_grad_output is None else make_grad_output(out)
        assert_rounded(
            torch.autograd.grad(out, x, grad_output)[0],
            torch.autograd.grad(exact, exact_x, to_float64(grad_output))[0],
        )


def check_reduction(rng, device):
    op = rng.choice(list(REDUCERS))
    row_shape = rng.choice(
        [[rng.randint(1, 20)], [rng.randint(1, 832)], [rng.randint(1, 9), rng.randint(1, 9)]]
    )
    outer_shape = [
        min(n, 40 if len(row_shape) == 1 and row_shape[0] > 20 else 300)
        for n in draw_shape(rng)[:2]
    ]
    dtype = rng.choice(FLOATS + ([] if op == "mean" else [torch.int32, torch.int64]))
    if dtype.is_floating_point:
        values = draw_tensor(
            rng, outer_shape + row_shape, dtype, device, rng.random() < 0.2
        ).contiguous()
        values = values.round() if rng.random() < 0.3 else values
    else:
        values = torch.randint(
            torch.iinfo(dtype).min, torch.iinfo(dtype).max, outer_shape + row_shape, device=device
        ).to(dtype)
    # Randomize the layout of the rows, keeping each row contiguous, then permute the axes.
    length, offset, rank = math.prod(row_shape), rng.choice([0, 0, 1, 8]), values.dim()
    rows = randomize_layout(rng, torch.zeros(outer_shape))
    pitch = length + rng.choice([0, 0, 0, 1, 8])
    strides = [s * pitch for s in rows.stride()] + list(torch.empty(row_shape).stride())
    storage = values.new_zeros(offset + (rows.untyped_storage().nbytes() // 4 + 1) * pitch)
    if 0 in strides:
        storage[:] = values.flatten()[torch.randint(values.numel(), storage.shape)]
    x = storage.as_strided(values.shape, strides, offset)
    x = x if 0 in strides else x.copy_(values)
    order = rng.sample(range(rank), rank) if rng.random() < 0.3 else list(range(rank))
    x = x.permute(order).detach().requires_grad_(dtype.is_floating_point)
    axes = [order.index(d) - rng.choice([0, rank]) for d in range(len(outer_shape), rank)]
    with reference.assert_kernels_called(*[f"reduce_{op}_forward"] * bool(x.numel())):
        assert_reduction(
            op, x, axes, rng.random() < 0.5, lambda out: draw_tensor(rng, out.shape, dtype, device)
        )
