import math

import numpy
import pytest
import torch

from tests.support.cases import REDUCERS, assert_reduction
from tests.support.reference import (
    FLOATS,
    assert_kernels_called,
    assert_rounded,
    assert_same,
    force_decomposition,
    ops,
)
from torch_paddle_ops import functional as F


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64], ids=str)
def test_reduction_with_any_length_and_alignment_matches_reference(dtype, device):
    storage = (
        torch.randn(37 * 833 + 8, device=device) * (1 if dtype.is_floating_point else 1e6)
    ).to(dtype)
    for length in range(1, 834):
        x = (
            storage[length % 3 :][: 37 * length]
            .view(37, length)
            .detach()
            .requires_grad_(dtype.is_floating_point)
        )
        for op in [op for op in REDUCERS if op != "mean" or dtype.is_floating_point]:
            if length <= 832:
                assert_reduction(op, x, [-1])
        with assert_kernels_called() as recorder:
            out = ops.reduce_max(x, [-1])
        assert recorder.has_called("reduce_max_forward") == (length <= 832)
        assert torch.equal(out, x.amax(-1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [1, 2, 3, 5, 8, 9, 16, 17, 33, 49, 128, 831, 832])
def test_reduction_with_special_values_and_ties_matches_reference(length, dtype, device):
    for special_value in math.nan, math.inf, -math.inf, 9, -9:
        x = torch.randn(2, length, length, device=device).to(dtype)
        x.diagonal(dim1=1, dim2=2).fill_(special_value)
        x[1, :, length // 2] = special_value
        for op in REDUCERS:
            assert_reduction(op, x.requires_grad_(), [-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [47, 255, 257, 513, 714, 831, 832])
def test_mean_of_equal_terms_is_accurate(length, dtype, device):
    value = torch.rand(2000, dtype=dtype, device=device) + 1
    with assert_kernels_called("reduce_mean_forward"):
        mean = ops.reduce_mean(value[:, None].repeat(1, length), [1])
    assert_rounded(mean, value.double(), ulps=8)


@pytest.mark.parametrize("length", [1, 3, 8, 49, 200])
def test_reduction_with_many_rows_matches_reference(length, device):
    x = torch.randn(700_001 // length, length, device=device).bfloat16().requires_grad_()
    for op in REDUCERS:
        assert_reduction(op, x, [1])


@pytest.mark.parametrize(
    ("make_input", "axis", "uses_kernel"),
    [
        (lambda x: x, [2, 3], True),
        (lambda x: x, None, True),
        (lambda x: x, [], True),
        (lambda x: x[..., :5], [-1], True),
        (lambda x: x.contiguous(memory_format=torch.channels_last), [1], True),
        (lambda x: x.contiguous(memory_format=torch.channels_last), [2, 3], False),
        (lambda x: x[..., :5], [2, 3], False),
        (lambda x: x[..., ::2], [-1], False),
        (lambda x: x, [0, 3], False),
    ],
)
def test_reduction_uses_kernel_only_for_contiguous_rows(make_input, axis, uses_kernel, device):
    x = make_input(torch.randn(2, 3, 7, 7, device=device)).requires_grad_()
    for op in REDUCERS:
        with assert_kernels_called() as recorder:
            assert_reduction(op, x, axis, keepdim=True)
        assert recorder.has_called(f"reduce_{op}_forward") == uses_kernel


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32])
def test_integer_reduction_promotes_only_sum(dtype, device):
    x = torch.full(
        (3, 700), 1 if dtype == torch.bool else torch.iinfo(dtype).max, dtype=dtype, device=device
    )
    assert ops.reduce_sum(x, [1]).tolist() == [700 * int(x[0, 0])] * 3
    assert (ops.reduce_sum(x).dtype, ops.reduce_max(x).dtype, ops.reduce_min(x, [1]).dtype) == (
        torch.int64,
        dtype,
        dtype,
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("length", [1, 3, 49])
def test_max_and_min_at_integer_limits_are_exact(length, dtype, device):
    for limit in torch.iinfo(dtype).min, torch.iinfo(dtype).max:
        x = torch.full((5, length), limit, dtype=dtype, device=device)
        assert ops.reduce_max(x, [1]).tolist() == ops.reduce_min(x, [1]).tolist() == [limit] * 5


@pytest.mark.parametrize("reduce", [F.max, F.min])
def test_max_and_min_with_create_graph_split_gradient_among_ties(reduce, device):
    x = torch.tensor([[1.0, 5, 5, 1], [2, 2, 2, 2]], device=device, requires_grad=True)
    (dx,) = torch.autograd.grad(reduce(x, 1).sum(), x, create_graph=True)
    assert dx.tolist() == [[0, 0.5, 0.5, 0] if reduce is F.max else [0.5, 0, 0, 0.5], [0.25] * 4]


def test_reduction_accepts_empty_and_0d_tensors(device):
    empty, scalar = torch.empty(3, 0, device=device), torch.tensor(2.5, device=device)
    assert ops.reduce_sum(empty, [1]).tolist() == [0] * 3
    assert ops.reduce_mean(empty, [1]).isnan().all()
    assert ops.reduce_max(empty, [0]).shape == (0,)
    for axis in None, [0], [-1]:
        assert [getattr(ops, f"reduce_{op}")(scalar, axis, True).tolist() for op in REDUCERS] == [
            2.5
        ] * 4


def test_functional_reduction_applies_dtype_and_axis(device):
    x = torch.full((2, 800), 100.0, dtype=torch.float16, device=device, requires_grad=True)
    with assert_kernels_called("reduce_sum_forward"):
        total = F.sum(x, -1, "float32")
    assert total.tolist() == [80000] * 2
    assert torch.equal(torch.autograd.grad(total.sum(), x)[0], torch.ones_like(x))
    assert F.sum(x, dtype="float32").item() == 160000  # on the library path
    assert F.sum(x, axis=0, dtype=torch.float32, keepdim=True).shape == (1, 800)
    assert F.sum(x, torch.tensor([0, 1]), torch.int32).dtype == torch.int32
    assert F.mean(torch.arange(4, device=device), dtype="float64").item() == 1.5


def test_sum_gradient_for_non_leaf_is_view(device):
    x = torch.randn(4, 3, device=device, requires_grad=True)
    non_leaf = x * 2
    assert torch.autograd.grad(F.sum(non_leaf, 1), non_leaf, x.new_ones(4))[0].stride() == (1, 0)
    with assert_kernels_called("reduce_even_backward"):
        F.sum(x, 1).backward(x.new_ones(4))
    assert torch.equal(x.grad, torch.ones_like(x))


def test_functional_reduction_accepts_tensor_axis_and_dim_alias():
    x, axis = torch.ones(2, 3), torch.tensor(0)
    assert F.sum(x, [axis]).tolist() == [2, 2, 2]
    axis += 1
    assert F.sum(x, [axis]).tolist() == F.sum(x, dim=1).tolist() == [3, 3]
    assert F.mean(x, dim=0).shape == (3,)
    with pytest.raises(TypeError, match="both axis and its alias"):
        F.sum(x, 0, dim=1)


@pytest.mark.parametrize(
    ("dtype_argument", "dtype"),
    [
        (int, torch.int64),
        (float, torch.float64),
        (bool, torch.bool),
        (complex, torch.complex128),
        ("bfloat16", torch.bfloat16),
        (numpy.float32, torch.float32),
        (numpy.longlong, torch.int64),
        (numpy.intc, torch.int32),
        (numpy.dtype("float64"), torch.float64),
    ],
    ids=str,
)
def test_sum_accepts_python_numpy_and_string_dtypes(dtype_argument, dtype):
    x = torch.tensor([2**31, 2**31 + 1])
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: F.sum(x, dtype=dtype_argument), fullgraph=True, backend="eager"
    )
    for out in F.sum(x, dtype=dtype_argument), compiled(x):
        torch.testing.assert_close(out, x.sum(dtype=dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype_argument", ["int", "float", "nn", list])
def test_mean_with_ambiguous_dtype_raises(dtype_argument):
    with pytest.raises(TypeError, match="such as 'float32'"):
        F.mean(torch.ones(2), dtype=dtype_argument)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("reduce", [ops.reduce_sum, ops.reduce_mean], ids=["sum", "mean"])
def test_reduction_of_negative_zeros_is_positive_zero(reduce, dtype, device):
    for shape in [(), *((3, n) for n in (*range(1, 18), 32, 64, 832, 833))]:
        x = torch.full(shape, -0.0, dtype=dtype, device=device)
        for axis in [-1], [0]:
            for out in reduce(x, axis), force_decomposition(reduce)(x, axis):
                assert_same(out, torch.zeros_like(out))
