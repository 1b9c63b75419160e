import threading

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.cases import REDUCERS
from tests.support.reference import assert_kernels_called, assert_same, ops
from torch_paddle_ops import functional as F
from torch_paddle_ops import nn, xpu

OPS = list(REDUCERS)
ENTRY_DTYPES = {
    "sum": {torch.float32, torch.float16, torch.int32, torch.int64, torch.int8},
    "mean": {torch.float32, torch.float16},
    "max": {torch.float32, torch.int32, torch.int64},
    "min": {torch.float32},
}
DTYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.bool,
]


def make_input(shape, dtype):
    return (torch.randn(shape) * 20).to(dtype)


def get_branch_or_status(ctx, call):
    """Runs `call`, and returns the branch that it took or its error status."""
    before = len(ctx.trace)
    try:
        call()
    except xpu.Error as error:
        assert len(ctx.trace) == before
        return error.status
    assert len(ctx.trace) == before + 1
    return ctx.trace[-1].branch


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [3, 130])  # one cluster has 64 cores
@pytest.mark.parametrize("length", [832, 833])
def test_entry_point_selects_branch_and_matches_reference(length, rows, dtype, op):
    ctx, x, entry_point = (
        xpu.Context(clusters=1),
        make_input((rows, length), dtype),
        getattr(xpu, f"fast_reduce_{op}"),
    )
    if dtype not in ENTRY_DTYPES[op]:
        with pytest.raises(TypeError, match=f"fast_reduce_{op}: x has dtype"):
            entry_point(ctx, x, [1])
        return
    uses_tiny_kernel = length == 832 and dtype.is_floating_point
    for rdims, branch in (
        ([1], "tiny" if uses_tiny_kernel else "library"),
        ([-1], "library"),
        ([0], "library"),
        ([0, 1], "library"),
    ):
        with assert_kernels_called(*["xpu_reduce_tiny"] * (branch == "tiny")):
            out = entry_point(ctx, x, rdims)
        assert ctx.trace[-1].branch == branch
        exact = REDUCERS[op](x.double() if dtype.is_floating_point else x, rdims).to(dtype)
        assert_close(
            out, exact, **({"rtol": 1e-3, "atol": 1e-2} if dtype.is_floating_point else {})
        )
    for device in "xpu1", "xpu3":
        other_ctx = xpu.Context(device)
        assert get_branch_or_status(other_ctx, lambda c=other_ctx: entry_point(c, x, [1])) == (
            4 if length == 832 else "library"
        )


@pytest.mark.parametrize("op_type", [-1, 0, 1, 2, 3, 4])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [3, 130])
@pytest.mark.parametrize("length", [832, 833])
def test_fast_reduce_tiny_follows_dispatch_table(length, rows, dtype, op_type):
    ctx, x = xpu.Context(clusters=1), make_input((rows, length), dtype)
    if dtype in (torch.float32, torch.float16) and 0 <= op_type <= 3 and length == 832:
        expected = "tiny"
    elif (dtype, op_type) == (torch.int8, 0) or (
        dtype in (torch.int32, torch.int64) and op_type in (0, 2, 3)
    ):
        expected = "library"
    else:
        expected = xpu.Status.NOT_IMPLEMENT
    assert get_branch_or_status(ctx, lambda: xpu.fast_reduce_tiny(ctx, x, op_type)) == expected


def test_invalid_parameter_takes_precedence_over_device():
    ctx = xpu.Context("xpu1")
    for x in torch.tensor(1.0), torch.ones(0, 3), torch.ones(3, 0), torch.ones(1).expand(2**30, 2):
        assert get_branch_or_status(ctx, lambda x=x: xpu.fast_reduce_tiny(ctx, x, 0)) == 1
    assert (
        get_branch_or_status(ctx, lambda: xpu.fast_reduce_tiny(None, torch.ones(3), 0))
        is xpu.Status.INVALID_PARAM
    )
    assert (
        get_branch_or_status(ctx, lambda: xpu.fast_reduce_sum(ctx, torch.ones(3), [1]))
        is xpu.Status.INVALID_PARAM
    )
    assert (
        get_branch_or_status(ctx, lambda: xpu.fast_reduce_tiny(ctx, torch.ones(3).int(), 0))
        is xpu.Status.NOT_IMPLEMENT
    )
    for invalid_options in {"device": "xpu4"}, {"clusters": 0}:
        with pytest.raises(ValueError, match=r"xpu\.Context"):
            xpu.Context(**invalid_options)


def compute_reference_sum(rows):
    """NumPy's cumsum adds from left to right in float32."""
    length = rows.shape[1]
    if length % 16 == 0 and length >= 32:
        rows = np.cumsum(rows.reshape(len(rows), -1, 16), 1, dtype=np.float32)[:, -1]
    return np.cumsum(rows, 1, dtype=np.float32)[:, -1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "clusters"), [(5, 8), (64, 1), (1999, 1), (1031, 8)])
def test_tiny_kernel_matches_accumulation_order_bitwise(rows, clusters, dtype):
    ctx = xpu.Context(clusters=clusters)
    for length in 1, 3, 15, 16, 17, 32, 33, 48, 49, 416, 417, 816, 831, 832:
        x = make_input((length, rows), dtype).T
        total = compute_reference_sum(x.float().numpy())
        for op_type, expected in enumerate([total, total / np.float32(length)]):
            assert torch.equal(
                xpu.fast_reduce_tiny(ctx, x, op_type), torch.from_numpy(expected).to(dtype)
            )
        x[::2, length // 2], x[1], x[2, 0], x[3, -1] = (torch.nan,) * 4
        for op_type, extreme in (2, np.fmax), (3, np.fmin):
            expected = torch.from_numpy(extreme.reduce(x.numpy(), 1))
            assert_same(xpu.fast_reduce_tiny(ctx, x, op_type), expected)


@pytest.mark.parametrize("length", [1, 2, 17, 32, 832])
def test_tiny_sum_of_negative_zeros_is_positive_zero(length):
    for op_type in 0, 1:
        out = xpu.fast_reduce_tiny(xpu.Context(), torch.full((3, length), -0.0), op_type)
        assert_same(out, torch.zeros(3))


@pytest.mark.parametrize("op", OPS)
def test_emulate_keeps_dtypes_shapes_and_gradients(op):
    ctx, reduce = xpu.Context(), getattr(ops, f"reduce_{op}")
    for dtype in [d for d in DTYPES if op != "mean" or d.is_floating_point]:
        for shape, axis, is_last_axis in (
            ((4, 5), [-1], True),
            ((5,), None, True),
            ((4, 5), [0], False),
            ((0, 5), [1], False),
            ((), None, False),
        ):
            x = make_input(shape, dtype).requires_grad_(dtype.is_floating_point)
            with xpu.emulate(ctx):
                out = reduce(x, axis, True)
            uses_tiny_kernel = (
                is_last_axis and dtype.is_floating_point and dtype in ENTRY_DTYPES[op]
            )
            assert ctx.trace.pop().branch == ("tiny" if uses_tiny_kernel else "library")
            expected = reduce(x, axis, True)
            assert not ctx.trace
            assert_close(out, expected)
            if x.requires_grad:
                assert_close(
                    torch.autograd.grad(out.sum(), x), torch.autograd.grad(expected.sum(), x)
                )


def test_emulate_applies_to_layers_in_current_thread_only():
    x = torch.randn(4, 5)
    with xpu.emulate(xpu.Context()) as ctx:
        thread = threading.Thread(target=ops.reduce_sum, args=(x,))
        thread.start(), thread.join()
        with xpu.emulate(xpu.Context("xpu1")), pytest.raises(xpu.Error):
            F.sum(x, -1)
        nn.ReduceMax(-1)(x), F.mean(x, -1), F.sum(x.half(), -1, "float32")
        ops.reduce_min.default(x=x, axis=[1]), ops.reduce_min(x.to("meta"))
    assert [record.op for record in ctx.trace] == ["max", "mean", "sum", "min"]


@pytest.mark.parametrize("compiled_before", [False, True])
def test_emulate_raises_under_compile(compiled_before):
    torch.compiler.reset()
    x, compiled = torch.randn(4, 5), torch.compile(lambda x: F.sum(x, -1), backend="aot_eager")
    if compiled_before:
        compiled(x)
    with xpu.emulate(xpu.Context()), pytest.raises(RuntimeError, match=r"xpu\.emulate"):
        compiled(x)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap])
def test_emulate_raises_under_transforms(transform):
    with xpu.emulate(xpu.Context()), pytest.raises(RuntimeError, match=r"xpu\.emulate"):
        transform(F.sum)(torch.randn(4, 5))
