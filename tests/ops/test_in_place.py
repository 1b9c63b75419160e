"""lerp_ and PReLU(inplace=True): version counters, overlap, leaves and saved tensors."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.marks import each_dispatch_path
from tests.support.reference import FLOATS, assert_kernels_called, ops
from tests.support.samples import compute_output_and_gradients
from tests.support.tensors import make_inference_tensor
from torch_paddle_ops import functional as F
from torch_paddle_ops import nn
from torch_paddle_ops.ops.prelu_inplace import prelu_

INPLACE_OPS = {
    "lerp_": lambda x: F.lerp_(x, torch.ones_like(x), 0.5),
    "lerp_ with a trainable weight": lambda x: F.lerp_(
        x, torch.ones_like(x), x.new_tensor(0.5, requires_grad=True)
    ),
    "prelu": lambda x: nn.PReLU(inplace=True, device=x.device)(x),
}
each_inplace_op = pytest.mark.parametrize("inplace_op", INPLACE_OPS.values(), ids=INPLACE_OPS)


@each_inplace_op
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@each_dispatch_path
def test_inplace_op_increments_version(dispatch_path, mode, inplace_op, device):
    x = torch.randn(5, device=device, requires_grad=True).exp()
    with mode():
        assert dispatch_path(inplace_op)(x) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()


@each_inplace_op
@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda t: t.requires_grad_(), "leaf Variable"),
        (lambda t: t.requires_grad_()[1:], "leaf Variable"),
        (lambda t: (t.requires_grad_() * 1).chunk(2)[0], "a view from split"),
        (lambda t: t[:1].expand(4), "single memory location"),
        (lambda t: t.unfold(0, 3, 1), "single memory location"),
        (make_inference_tensor, "inference tensor"),
    ],
)
def test_inplace_op_on_unwritable_tensor_raises_without_mutation(view, message, inplace_op, device):
    x = view(-torch.arange(1.0, 7.0, device=device))
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match=message):
        inplace_op(x)
    assert torch.equal(x, before)


def test_inplace_lerp_with_aliased_input_rejects_only_dense_partial_overlap(device):
    base = torch.arange(24.0, device=device).view(4, 6)
    for x, y in (lambda t: t[1:], lambda t: t[:-1]), (lambda t: t, lambda t: t[0]):
        t = base.clone()
        with pytest.raises(RuntimeError, match="lerp_: y and x overlap"):
            ops.lerp_(x(t), y(t), 0.5)
        assert torch.equal(t, base)
    interleaved = [
        (lambda t: t, lambda t: t),
        (lambda t: t[:, :3], lambda t: t[:, 3:]),
        (lambda t: t[:, 1:], lambda t: t[:, :-1]),
    ]
    for x, y in [*interleaved, (lambda t: t.as_strided((3, 2), (2, 3)), lambda t: base[0, :2])]:
        t = base.clone()
        assert torch.equal(F.lerp_(x(t), y(t), 0.5), (x(base) + y(base)) / 2)


def test_inplace_lerp_with_half_input_calls_one_kernel(device):
    state, data = (
        torch.ones(1000, device=device),
        torch.full((1000,), 2, dtype=torch.bfloat16, device=device),
    )
    weight = torch.tensor(0.001, dtype=torch.float64)  # on the CPU, whatever the data's device
    ops.lerp_(state, data, 0)
    with assert_kernels_called() as recorder:
        ops.lerp_(state, data, 0.001)
    assert recorder.names == ["paddle_ops::lerp_overwrite"]
    with assert_kernels_called("lerp_overwrite"):
        ops.lerp_(state, data, weight)
    assert_close(state, torch.full_like(state, 2 - 0.999**2))


def make_inplace_prelu(slopes, device, dtype=torch.float32):
    layer = nn.PReLU(len(slopes), inplace=True, device=device, dtype=dtype)
    layer.weight.data = torch.tensor(slopes, device=device, dtype=dtype)
    return layer


SLOPES = [0.25, -0.5, 0.0, -0.0, 1e-30, -1e-30, 1e-8, 3.0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("create_graph", [False, True])
def test_inplace_prelu_with_any_slope_matches_out_of_place(create_graph, dtype, device):
    layer = make_inplace_prelu(SLOPES, device)
    x = torch.randn(5, 8, 3, 7, device=device).to(dtype, memory_format=torch.channels_last)
    x[0], x[1] = 0, x[1] * 1e-3
    x.requires_grad_()
    out, expected = layer(x * 1), ops.prelu(x, layer.weight)
    assert_close(out, expected, rtol=0, atol=1e-17)
    actual_grads, expected_grads = (
        torch.autograd.grad(t, [x, layer.weight], torch.ones_like(t), create_graph=create_graph)
        for t in (out, expected)
    )
    assert torch.equal(actual_grads[0], expected_grads[0])
    assert_close(
        actual_grads[1], expected_grads[1], rtol=4e-3 if dtype == torch.bfloat16 else 1e-6, atol=0
    )


@pytest.mark.parametrize("create_graph", [False, True])
def test_inplace_prelu_with_bias_matches_reference(create_graph, device):
    shapes = (5, 8, 7), (8,), (8,)
    x, alpha, bias = inputs = [torch.randn(s, device=device, requires_grad=True) for s in shapes]
    with assert_kernels_called("prelu_overwrite"):
        out = prelu_(x * 1, alpha, None, "NCHW", bias)
    expected, grad_output = torch.prelu(x + bias[:, None], alpha), torch.randn_like(x)
    actual = torch.autograd.grad(out, inputs, grad_output, create_graph=create_graph)
    assert_close((out, *actual), (expected, *torch.autograd.grad(expected, inputs, grad_output)))


def test_inplace_prelu_saves_output_and_one_bit_per_element(device):
    layer, x = (
        make_inplace_prelu(SLOPES, device),
        torch.randn(4, 8, 100, device=device, requires_grad=True) * 1,
    )
    with assert_kernels_called("prelu_overwrite"):
        saved = [t for t in layer(x).grad_fn.saved_tensors if t is not None]
    extra_bytes = sum(t.nbytes for t in saved if t.data_ptr() != x.data_ptr())
    assert extra_bytes == x.numel() // 8 + layer.weight.nbytes


def test_inplace_prelu_with_layout_changing_hook_matches_reference(device):
    layer = make_inplace_prelu(SLOPES, device)
    x = (
        torch.randn(2, 8, 3, 3, device=device)
        .to(memory_format=torch.channels_last)
        .requires_grad_()
    )

    def run_with_hook(x):
        out = layer(x * 1)
        out.grad_fn._raw_saved_tensors[0].register_hooks(
            lambda t: t.detach().contiguous(), lambda t: t
        )
        return out

    actual = compute_output_and_gradients(run_with_hook, [x], [layer.weight])
    assert_close(
        actual,
        compute_output_and_gradients(lambda x: torch.prelu(x, layer.weight), [x], [layer.weight]),
    )


def test_inplace_prelu_with_mutated_output_raises_in_backward(device):
    out = make_inplace_prelu([0.25], device)(torch.randn(5, device=device))
    out += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def run_with_save_on_cpu(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


@pytest.mark.parametrize("run", [run_with_save_on_cpu, partial(checkpoint, use_reentrant=False)])
def test_inplace_prelu_under_saved_tensor_hooks_allows_output_mutation(run, device):
    layer, x = (
        make_inplace_prelu(SLOPES, device),
        torch.randn(6, 8, device=device, requires_grad=True),
    )

    def run_inplace(x):
        x = x * 1
        assert layer(x) is x
        return x.add_(1).sin()

    assert_close(
        compute_output_and_gradients(partial(run, run_inplace), [x], [layer.weight]),
        compute_output_and_gradients(
            lambda x: (x.prelu(layer.weight) + 1).sin(), [x], [layer.weight]
        ),
    )


def test_inplace_prelu_second_derivative_is_correct_or_raises(device):
    layer = make_inplace_prelu(SLOPES, device, torch.float64)
    x = torch.randn(6, 8, dtype=torch.float64, device=device, requires_grad=True)

    def compute_penalty_gradients(activation, k):
        first = torch.autograd.grad(
            activation(x * 1).sin().sum(), [x, layer.weight], create_graph=True
        )
        return torch.autograd.grad(first[k].square().sum(), [x, layer.weight])

    assert_close(
        compute_penalty_gradients(layer, 0),
        compute_penalty_gradients(lambda x: torch.prelu(x, layer.weight), 0),
    )
    with pytest.raises(RuntimeError, match="cannot be differentiated again"):
        compute_penalty_gradients(layer, 1)


def test_inplace_prelu_under_compile_and_transforms_matches_reference(device):
    layer, x = (
        make_inplace_prelu(SLOPES, device),
        torch.randn(6, 8, device=device, requires_grad=True),
    )

    def run_inplace(x):
        x = x * 1
        layer(x)
        return x

    def run_reference(x):
        return torch.prelu(x, layer.weight)

    expected = compute_output_and_gradients(run_reference, [x], [layer.weight])
    assert_close(
        compute_output_and_gradients(
            torch.compile(run_inplace, fullgraph=True, backend="aot_eager"), [x], [layer.weight]
        ),
        expected,
    )
    assert_close(torch.func.jacfwd(run_inplace)(x), torch.func.jacfwd(run_reference)(x))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        run_inplace(x).sum().backward()
    assert_close(
        (x.grad, layer.weight.grad), torch.autograd.grad(run_reference(x).sum(), [x, layer.weight])
    )


def test_inplace_lerp_with_weight_aliasing_x_saves_original_weight(device):
    leaf = torch.tensor([0.25, 0.5], device=device, requires_grad=True)
    x = leaf * 1
    F.lerp_(x, torch.full_like(x, 5), x.detach()).sum().backward()
    assert leaf.grad.tolist() == [0.75, 0.5]


def test_inplace_prelu_with_slope_aliasing_x_saves_original_slope(device):
    leaf = torch.tensor([[-2.0, -3.0]], device=device, requires_grad=True)
    x = leaf * 1
    prelu_(x, x.detach(), None, "NCHW", None).sum().backward()
    assert leaf.grad.tolist() == [[-2, -3]]


def test_inplace_op_on_negative_view_is_correct(device):
    x = torch.tensor([1 + 2j], device=device).conj().imag
    assert F.lerp_(x, torch.zeros_like(x), 0.5).item() == -1
    assert make_inplace_prelu([0.25], device)(x).item() == -0.25


def test_inplace_lerp_on_lazy_clone_reports_no_overlap(device):
    y = torch.arange(4.0, device=device)
    assert F.lerp_(torch._lazy_clone(y)[1:], y[:-1], 0.5).tolist() == [0.5, 1.5, 2.5]
    assert y.tolist() == [0, 1, 2, 3]
