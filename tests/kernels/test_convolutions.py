"""The convolution kernels and foldings against float64. The CPU runs the GPU's per-thread code."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from torch_paddle_ops.graph.layout.implementations import list_implementations
from torch_paddle_ops.graph.layout.layers import describe_convolution
from torch_paddle_ops.ops.convolution import depthwise, direct, folding
from torch_paddle_ops.ops.convolution.options import Options
from torch_paddle_ops.ops.reformat import copy_to_channels_last

pytestmark = pytest.mark.usefixtures("exact_convolutions")
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
fewer_examples = settings(max_examples=settings().max_examples // 3)
LAYOUTS = st.sampled_from(["channels_last", "channels_last", "contiguous", "slice", "offset"])


def make_tensor(shape, dtype, device, layout="contiguous"):
    """Small integers, whose sums are exact in float32."""
    start, extra = {"slice": (8, 16), "offset": (1, 3)}.get(layout, (0, 0))
    x = torch.randint(-3, 4, (shape[0], shape[1] + extra, *shape[2:])).to(device, dtype)
    x = x if layout == "contiguous" else copy_to_channels_last(x, dtype)
    return x[:, start : start + shape[1]]


def convolve_reference(x, weight, bias, options, groups):
    output_padding = options.output_padding or [0] * len(options.stride)
    is_transposed = bool(options.output_padding)
    return torch.convolution(x, weight, bias, *options[:3], is_transposed, output_padding, groups)


def compute_reference(operands, options, groups, grad_output=None):
    """Returns the output in float64, and with `grad_output` each operand's gradient."""
    leaves = [x if x is None else x.detach().cpu().double().requires_grad_() for x in operands]
    out = convolve_reference(*leaves, options, groups)
    if grad_output is not None:
        out.backward(grad_output.cpu().double())
    return out.detach(), [x if x is None else x.grad for x in leaves]


def assert_rounded_once(actual, expected):
    assert_close(actual.cpu(), expected.to(actual.dtype), rtol=0, atol=0, equal_nan=True)


def assert_channels_last(x):
    assert x.movedim(1, -1).is_contiguous()


@st.composite
def draw_geometry(draw, rank, max_kernel_size, max_stride, is_transposed=False, max_size=13):
    """Returns the spatial sizes, the kernel size and the Options."""
    axes = []
    for _ in range(rank):
        kernel_size = draw(st.integers(1, max_kernel_size))
        stride, dilation = draw(st.integers(1, max_stride)), draw(st.sampled_from([1, 1, 2, 3, 4]))
        reach = dilation * (kernel_size - 1)
        padding = draw(st.one_of(st.just(reach // 2), st.integers(0, reach + 2)))
        min_size = 1 + max(0, 2 * padding - reach if is_transposed else reach - 2 * padding)
        size = min_size + draw(st.integers(0, max_size))
        extra = draw(st.integers(0, stride - 1))
        axes.append((size, kernel_size, stride, padding, dilation, extra))
    sizes, kernel_size, *options = zip(*axes, strict=True)
    return sizes, kernel_size, Options(*options[: 3 + is_transposed])


def check_gradients(convolve, operands, options, groups, layout):
    out = convolve(*operands)
    grad_output = make_tensor(out.shape, out.dtype, out.device, layout)
    expected, expected_gradients = compute_reference(operands, options, groups, grad_output)
    assert_rounded_once(out, expected)
    assert_channels_last(out)
    out.backward(grad_output)
    for operand, gradient in zip(operands, expected_gradients, strict=True):
        if operand is not None and operand.requires_grad:
            assert_rounded_once(operand.grad, gradient)


@each_dtype
@fewer_examples
@given(data=st.data(), layouts=st.tuples(LAYOUTS, LAYOUTS))
def test_depthwise_matches_float64(device, data, dtype, layouts):
    rank = data.draw(st.integers(1, 2))
    max_kernel_size = data.draw(st.sampled_from([3, 3, 5, 7]))
    geometry = draw_geometry(rank, max_kernel_size, 2, max_size=150 if rank == 1 else 10)
    sizes, kernel_size, options = data.draw(geometry)
    channel_count = data.draw(st.sampled_from([1, 2, 3, 4, 8, 12, 24, 35, 72, 136]))
    shape = data.draw(st.integers(1, 3)), channel_count, *sizes
    weight_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
    x = make_tensor(shape, dtype, device, layouts[0])
    weight = make_tensor((channel_count, 1, *kernel_size), weight_dtype, device, layouts[1])
    bias = make_tensor((channel_count, 2), weight_dtype, device)[:, 0]
    operands = x, weight, data.draw(st.sampled_from([bias, None]))
    mask = data.draw(st.sampled_from([7, 7, 7, 1, 2, 5, 6]))
    for index, operand in enumerate(operands):
        if operand is not None:
            operand.requires_grad_(bool(mask >> index & 1))
    check_gradients(
        lambda *operands: depthwise.convolve(*operands, *options),
        *(operands, options, channel_count, layouts[1]),
    )


@given(data=st.data())
def test_depthwise_nan_reaches_only_its_windows(device, data):
    sizes, kernel_size, options = data.draw(draw_geometry(2, 7, 2, max_size=5))
    x = make_tensor((1, 4, *sizes), torch.float32, device, "channels_last")
    weight = torch.ones(4, 1, *kernel_size, device=device, requires_grad=True)
    indicator = torch.zeros(x.shape, dtype=torch.float64)
    index = 0, 1, *(data.draw(st.integers(0, size - 1)) for size in sizes)
    x[index], indicator[index] = math.nan, 1
    out = depthwise.convolve(x.requires_grad_(), weight, None, *options)
    is_reached = compute_reference((indicator, weight, None), options, 4)[0] > 0
    assert out.isnan().cpu().equal(is_reached)
    (grad_weight,) = torch.autograd.grad(out, weight, torch.ones_like(out), retain_graph=True)
    assert grad_weight.isnan().flatten(1).any(1).tolist() == [False, is_reached.any(), False, False]
    grad_output = torch.zeros_like(out)
    grad_output[0, 2, -1, 0] = 1
    expected = compute_reference((indicator, weight, None), options, 4, grad_output)[1][0] > 0
    (grad_x,) = torch.autograd.grad(out, x, grad_output.masked_fill(grad_output > 0, math.nan))
    assert grad_x.isnan().cpu().equal(expected)


def test_depthwise_higher_derivatives_match_pytorch(device):
    def differentiate_twice(convolve):
        leaves = [each.clone().requires_grad_() for each in (x, weight, bias)]
        gradients = torch.autograd.grad(convolve(*leaves).sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), leaves)

    shapes, options = [(2, 4, 7, 6), (4, 1, 3, 2), (4,)], Options((2, 1), (1, 1), (1, 2))
    x, weight, bias = (torch.randn(shape, device=device) for shape in shapes)
    assert_close(
        differentiate_twice(lambda *operands: depthwise.convolve(*operands, *options)),
        differentiate_twice(lambda *operands: convolve_reference(*operands, options, 4)),
        rtol=1e-4,
        atol=1e-3,
    )


def test_depthwise_backward_uses_weight_that_forward_used(device):
    x = make_tensor((2, 4, 9), torch.bfloat16, device).requires_grad_()
    weight, options = make_tensor((4, 1, 3), torch.float32, device), Options((1,), (1,), (1,))
    out = depthwise.convolve(x, weight, None, *options)
    _, (expected, _, _) = compute_reference((x, weight, None), options, 4, torch.ones_like(out))
    weight.zero_()
    out.sum().backward()
    assert_rounded_once(x.grad, expected)


@st.composite
def draw_dense_layer(draw, dtype, device, max_stride, groups=1):
    rank, is_transposed = draw(st.integers(1, 3)), draw(st.booleans())
    geometry = draw_geometry(rank, (9, 4, 2)[rank - 1], max_stride, is_transposed, 36 // rank**2)
    sizes, kernel_size, options = draw(geometry)
    inputs, outputs = (groups * draw(st.sampled_from([1, 2, 3, 4, 8, 17, 24])) for _ in range(2))
    x = make_tensor((draw(st.integers(1, 2)), inputs, *sizes), dtype, device, draw(LAYOUTS))
    channels = (inputs, outputs // groups) if is_transposed else (outputs, inputs // groups)
    weight = make_tensor((*channels, *kernel_size), torch.float32, device, draw(LAYOUTS))
    bias = make_tensor((outputs, 2), torch.float32, device)[:, 0] if draw(st.booleans()) else None
    return (x, weight, bias), options


@each_dtype
@fewer_examples
@given(data=st.data())
def test_direct_matches_float64(device, data, dtype):
    operands, options = data.draw(draw_dense_layer(dtype, device, direct.MAX_STRIDE))
    out = direct.convolve(*operands, *options)
    assert_rounded_once(out, compute_reference(operands, options, 1)[0])
    assert_channels_last(out)


def describe_layer(operands, options, groups):
    x, weight, _ = operands
    name = f"conv{'_transpose' * bool(options.output_padding)}{x.dim() - 2}d"
    keywords = {key: value for key, value in options._asdict().items() if value}
    function, keywords = getattr(torch, name), keywords | {"groups": groups}
    out = function(x.double(), weight.double(), **keywords)
    return describe_convolution(function, (x, weight), keywords, out)


@given(data=st.data(), groups=st.sampled_from([1, 1, 2]))
def test_folding_matches_float64(device, data, groups):
    operands, options = data.draw(draw_dense_layer(torch.float64, device, 4, groups))
    operands = [x if x is None else x.double().requires_grad_() for x in operands]
    coarse = data.draw(st.sampled_from([1, 2, 4, 8]))
    fine = coarse * data.draw(st.sampled_from([1, options.stride[-1]]))
    paddings = data.draw(st.tuples(*[st.sampled_from([0, 0, 1, 3])] * 2))
    choice = folding.Folding(fine, coarse, *paddings, groups > 1)
    check_gradients(
        lambda *operands: folding.convolve(*operands, *options, groups, *choice),
        *(operands, options, groups, data.draw(LAYOUTS)),
    )


@fewer_examples
@given(data=st.data())
def test_folding_is_listed_only_if_each_position_reaches_weight_gradient(data):
    is_transposed = data.draw(st.booleans())
    sizes, kernel_size, options = data.draw(draw_geometry(1, 5, 3, is_transposed, max_size=6))
    x, weight = torch.ones(1, 1, *sizes), torch.ones(1, 1, *kernel_size, requires_grad=True)
    layer = describe_layer((x, weight, None), options, 1)
    foldings = [each for each in list_implementations(layer) if each[:2] != (1, 1)]
    assume(foldings)
    grad_output = torch.ones(layer.output_shape)
    out, (grad_x, _, _) = compute_reference((x, weight, None), options, 1, grad_output)
    assert out.min() > 0 and grad_x.min() > 0
    frozen = list_implementations(layer._replace(trains_weight=False))
    assert {each[:2] for each in frozen} == {(1, 1)}


@pytest.mark.parametrize(
    ("weight_shape", "stride", "padding", "message"),
    [
        ((4, 1, 9), [1], [4], "kernel sizes of at most 7"),
        ((3, 1, 3), [1], [1], r"expected shape \[4, 1\]"),
        ((4, 1, 3), [0], [1], r"stride is \[0\]"),
        ((4, 1, 3), [1, 1], [1], r"stride is \[1, 1\]"),
        ((4, 1, 3), [1], [-1], r"padding is \[-1\]"),
        ((4, 1, 7), [1], [0], "the output has shape"),
        ((4, 1, 3, 3), [1], [1], "expected the same rank"),
    ],
)
def test_depthwise_rejects_invalid_arguments(device, weight_shape, stride, padding, message):
    x, weight = torch.ones(2, 4, 5, device=device), torch.ones(weight_shape, device=device)
    with pytest.raises(RuntimeError, match=message):
        depthwise.convolve(x, weight, None, stride, padding, [1])
