"""The PReLU patterns that fuse matches and rejects, and their report entries."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_paddle_ops
from tests.support.fused import (
    CubeFunction,
    CustomForwardModel,
    assert_same_step,
    make_conv_prelu,
    make_fused_and_eager_models,
    make_images,
    make_prelu,
    profile_kernels,
)
from tests.support.marks import needs_cuda
from torch_paddle_ops import fuse

each_inplace_option = pytest.mark.parametrize("inplace", [False, True])


class Compact(nn.Module):
    """A loop over a ModuleList and a residual `+=`, as in compact super-resolution networks."""

    def __init__(self):
        super().__init__()
        self.body = nn.ModuleList()
        for in_channels in 3, 8, 8:
            self.body.extend([nn.Conv2d(in_channels, 8, 3, padding=1), nn.PReLU(8)])
            self.body[-1].weight.data = torch.tensor([0.25, -0.5, 0, 1e-30, -1e-30, 1e-7, 2, 0.1])
        self.body.append(nn.Conv2d(8, 3, 1))

    def forward(self, x):
        out = x
        for layer in self.body:
            out = layer(out)
        out += x
        return out


def assert_fuses(model, x, bias_count, inplace=False):
    fused, eager = make_fused_and_eager_models(model.to(x), inplace)
    assert assert_same_step(fused, eager, x).bias_count == bias_count
    return fused


@each_inplace_option
def test_module_list_loop_is_fused(inplace, device):
    fused, eager = make_fused_and_eager_models(Compact().to(device).double(), inplace)
    assert [record.reason for record in fused.fusion_report] == ["it has not been called yet"] * 3
    kernel_calls = assert_same_step(fused, eager, x := make_images(device))
    assert (kernel_calls.prelu_count, kernel_calls.bias_count, kernel_calls.inplace_count) == (
        3,
        3,
        3 * inplace,
    )
    assert "paddle_ops::prelu_backward" in kernel_calls.names
    assert fused.fusion_report == [
        (f"body.{k + 1}", (f"body.{k}",), inplace, "") for k in (0, 2, 4)
    ]
    assert str(fused.fusion_report[0]) == "body.1: fused with body.0" + ", in place" * inplace
    for mode in torch.no_grad, torch.inference_mode:
        with mode(), profile_kernels() as kernel_calls:
            assert_close(fused.eval()(x), eager(x))
        assert (kernel_calls.bias_count, kernel_calls.inplace_count) == (3, 3 * inplace)


@pytest.mark.parametrize(
    ("layer", "slope_count", "shape", "bias_count"),
    [
        (nn.Linear(4, 5), 5, (3, 4), 1),
        (nn.Linear(4, 5), 1, (2, 3, 4), 1),
        (nn.Linear(4, 5), 5, (2, 5, 4), 0),  # the slopes and the bias lie along different axes
        (nn.Linear(4, 5), 1, (4,), 0),
        (nn.Linear(4, 5), 5, (0, 4), 1),
        (nn.Conv1d(4, 4, 1), 4, (2, 4, 4), 1),
        (nn.Conv1d(4, 4, 1), 4, (4, 4), 0),  # unbatched
        (nn.Conv2d(4, 5, 3, padding=1, padding_mode="reflect"), 1, (2, 4, 3, 3), 1),
        (nn.Conv2d(4, 4, 3, padding="same", groups=4), 4, (2, 4, 3, 3), 1),
        (nn.ConvTranspose3d(4, 5, 2), 5, (2, 4, 2, 2, 2), 1),
        (nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 5, 1)), 5, (2, 4, 3), 1),
        (nn.Conv1d(4, 5, 1, bias=False), 5, (2, 4, 3), 0),
    ],
)
def test_bias_is_fused_only_for_supported_layers(layer, slope_count, shape, bias_count, device):
    x = torch.randn(shape, device=device, dtype=torch.float64)
    for inplace in False, True:
        model = nn.Sequential(copy.deepcopy(layer), make_prelu(slope_count), nn.Tanh()).to(x)
        kernel_calls = assert_same_step(*make_fused_and_eager_models(model, inplace), x)
        assert (kernel_calls.prelu_count, kernel_calls.bias_count) == (1, bias_count)


class Subclass(nn.PReLU):
    """A PReLU subclass like timm's."""

    def forward(self, input):
        return F.prelu(input, self.weight)


@pytest.mark.parametrize(
    ("forward_function", "name"),
    [
        (lambda m, x: m.sub(m.conv(x)), "sub"),
        (lambda m, x: m.custom(m.conv(x)), "custom"),
        (lambda m, x: F.prelu(m.conv(x), m.act.weight), ":prelu"),
        (lambda m, x: torch.prelu(weight=m.act.weight * 2, input=m.conv(x)), ":prelu"),
        (lambda m, x: m.conv(x).prelu(m.act.weight), ":prelu"),
        (lambda m, x: m.act(F.conv2d(x, bias=m.conv.bias, weight=m.other.weight)), "act"),
    ],
)
def test_prelu_call_variant_is_fused(forward_function, name):
    model = CustomForwardModel(
        forward_function, sub=Subclass(3), custom=torch_paddle_ops.nn.PReLU((3, 6, 6))
    )
    report = assert_fuses(model, make_images(), 1).fusion_report
    assert [record.prelu for record in report][:3] == ["act", "sub", "custom"]
    assert [record.prelu for record in report if record.layers] == [name]


def store_in_attribute(m, x):
    m.features = m.conv(x)
    return m.act(m.features)


def convolve_in_no_grad(m, x):
    with torch.no_grad():
        y = m.conv(x)
    return m.act(y) + m.other(x)


def mutate_bias(m, x):
    y = m.conv(x)
    m.conv.bias.data.add_(1)
    return m.act(y)


def fill_buffer(m, x):
    y = torch.zeros(x.shape, dtype=x.dtype)
    y[:] = m.conv(x)
    return m.act(y)


def query_sizes(m, x):
    y = m.conv(x)
    return m.act(y).view(y.shape[0], y.size(1), -1)


FORWARDS = {
    "direct": (lambda m, x: m.act(m.conv(x)), 1),
    "through Identity": (lambda m, x: m.act(m.skip(m.conv(x))), 1),
    "one PReLU, two layers": (lambda m, x: m.act(m.other(m.act(m.conv(x)))), 2),
    "pair used twice": (lambda m, x: m.act(m.conv(m.act(m.conv(x)))), 2),
    "layer used alone too": (lambda m, x: m.act(m.conv(x)) + m.conv(x), 1),
    "bias mutation in between": (mutate_bias, 1),
    "size query": (query_sizes, 1),
    "second user": (lambda m, x: m.act(y := m.conv(x)) + y, 0),
    "mutation in between": (lambda m, x: m.act(m.conv(x).mul_(3)), 0),
    "control flow on data": (lambda m, x: m.act(m.conv(x)) if x.sum() < 1e9 else x, 0),
    "custom Function": (lambda m, x: CubeFunction.apply(m.act(m.conv(x))), 0),
    "checkpoint": (lambda m, x: checkpoint(m.act, m.conv(x), use_reentrant=False), 0),
    "stored in an attribute": (store_in_attribute, 0),
    "buffer that is filled": (fill_buffer, 0),
    "under no_grad": (convolve_in_no_grad, 0),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_bias_is_fused_only_if_safe(name):
    forward_function, bias_count = FORWARDS[name]
    fused, eager = make_fused_and_eager_models(CustomForwardModel(forward_function))
    for size in 6, 7:  # the second is traced with symbolic sizes
        kernel_calls = assert_same_step(fused, eager, make_images(size=size))
        assert kernel_calls.bias_count == bias_count
        assert kernel_calls.prelu_count + kernel_calls.norm_count >= 1
    (record,) = fused.fusion_report
    assert bool(record.layers) == bool(bias_count) != bool(record.reason)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.transpose(0, 3), lambda x: x[..., ::2], lambda x: x[:1].mT.expand(4, 3, 6, 6)],
)
def test_standalone_prelu_returns_eager_strides(view):
    assert_same_step(
        *make_fused_and_eager_models(CustomForwardModel(lambda m, x: m.act(view(x)))), make_images()
    )


def add_to_output(m, x):
    y = m.act(m.conv(x))
    y += x
    return y.sin()


def assign_to_output(m, x):
    y = m.act(m.conv(x))
    y[0] = 1
    return y.sin()


def mutate_through_data(m, x):
    y = m.act(m.conv(x))
    y.data.clamp_(min=-0.1)
    return y.sin()


LIBRARY = torch.library.Library("fusion_tests", "DEF")
LIBRARY.define("halve(Tensor(a!) x) -> ()")
LIBRARY.impl("halve", lambda x: None, "Meta")


@torch.library.impl(LIBRARY, "halve", "CPU")
def halve(x):
    x.numpy()[:] /= 2  # bypasses autograd, like a C++ kernel


def mutate_with_custom_op(m, x):
    y = m.act(m.conv(x))
    torch.ops.fusion_tests.halve(y.detach())
    return y.sin()


def normalize_output(m, x):
    """Mirrors the layer norm of asteroid's ConvTasNet."""
    y = m.act(m.conv(x))
    axes = torch.arange(1, len(y.shape)).tolist()
    y = (y - y.mean(axes, keepdim=True)) / (y.var(axes, keepdim=True) + 1e-8).sqrt()
    return (m.act.weight * y.transpose(1, -1)).transpose(1, -1)


@pytest.mark.parametrize(
    ("forward_function", "is_safe"),
    [
        (add_to_output, False),
        (assign_to_output, False),
        (mutate_through_data, False),
        (mutate_with_custom_op, False),
        (lambda m, x: m.act(m.conv(x)), False),
        (lambda m, x: m.act(m.conv(x)).flatten(1)[0], False),
        (lambda m, x: m.relu(m.drop(m.act(m.conv(x)))).sin(), False),
        (lambda m, x: m.act(m.conv(x)).flatten(1)[0].mul_(2).sin(), False),
        (lambda m, x: F.relu(m.act(m.conv(x)).chunk(1)[0].clone(), True).sin(), True),
        (lambda m, x: m.act(x).sin(), False),
        (lambda m, x: m.act(x.tanh()).sin(), False),
        (lambda m, x: m.act(y := m.conv(x)).sin() + y, False),
        (lambda m, x: m.act(m.conv(x) + x).sin(), True),
        (lambda m, x: m.relu(m.other(m.act(m.conv(x)))), True),
        (lambda m, x: m.other(x).add_(m.act(m.conv(x))), True),
        (normalize_output, True),
    ],
)
def test_prelu_runs_inplace_only_if_safe(forward_function, is_safe):
    fused, eager = make_fused_and_eager_models(CustomForwardModel(forward_function), inplace=True)
    assert assert_same_step(fused, eager, make_images()).inplace_count == is_safe
    (record,) = fused.fusion_report
    assert record.inplace == is_safe
    assert is_safe or record.reason


def test_inplace_fusion_reduces_saved_memory():
    def measure_saved_bytes(model):
        storages = {}
        out = model(make_images(size=32).float())
        nodes = [out.grad_fn]
        for node in nodes:
            nodes += [child for child, _ in node.next_functions if child and child not in nodes]
            for tensor in (
                *getattr(node, "saved_tensors", ()),
                getattr(node, "_saved_input", None),
            ):
                if tensor is not None:
                    storages[tensor.data_ptr()] = tensor.nbytes
        return sum(storages.values())

    assert measure_saved_bytes(fuse(Compact(), inplace=True)) < 0.6 * measure_saved_bytes(
        fuse(Compact())
    )


def test_uncapturable_model_has_submodules_fused():
    def forward_function(m, x):
        for block in m.blocks:
            x = block(x) if x.sum() < 1e9 else x
        return m.act(x)

    model = CustomForwardModel(
        forward_function, blocks=nn.ModuleList(make_conv_prelu(nn.Tanh()) for _ in range(20))
    )
    fused, eager = make_fused_and_eager_models(model, inplace=True)
    for _ in range(4):
        kernel_calls = assert_same_step(fused, eager, make_images())
        assert (kernel_calls.prelu_count, kernel_calls.bias_count, kernel_calls.inplace_count) == (
            21,
            20,
            20,
        )
    report = fused.fusion_report
    assert report.captures == 2 + 1 + 1  # the model twice, one block for all, and the lone PReLU
    assert "the model cannot be captured" in report[0].reason
    assert report[20] == ("blocks.19.1", ("blocks.19.0",), True, "")


def test_sequential_with_unsupported_child_loses_at_most_one_match():
    fused, eager = make_fused_and_eager_models(
        nn.Sequential(*make_conv_prelu(), *make_conv_prelu(), *make_conv_prelu())
    )
    assert assert_same_step(fused, eager, make_images()).bias_count == 3
    handle = fused[2].register_forward_hook(lambda *_: None)
    kernel_calls = assert_same_step(fused, eager, make_images())
    assert (kernel_calls.prelu_count, kernel_calls.bias_count) == (3, 2)
    assert "2 has a hook" in fused.fusion_report[1].reason
    handle.remove()
    fused.register_forward_hook(lambda *_: None)
    assert assert_same_step(fused, eager, make_images()).bias_count == 3
    assert not fused.fusion_report[1].reason
    unsupported_layer = CustomForwardModel(lambda m, x: CubeFunction.apply(x))
    fused.insert(2, unsupported_layer), eager.insert(2, copy.deepcopy(unsupported_layer))
    assert assert_same_step(fused, eager, make_images()).bias_count == 3


def test_inplace_layer_stays_inplace():
    model = make_conv_prelu(
        nn.Conv2d(3, 3, 1), torch_paddle_ops.nn.PReLU(3, inplace=True), nn.Tanh()
    )
    kernel_calls = assert_same_step(*make_fused_and_eager_models(model), make_images())
    assert (kernel_calls.bias_count, kernel_calls.inplace_count) == (1, 1)


def test_many_input_sizes_need_few_captures():
    fused, eager = make_fused_and_eager_models(
        make_conv_prelu(nn.Conv2d(3, 3, 3, 2), make_prelu(), nn.AdaptiveAvgPool2d(1))
    )
    with profile_kernels() as kernel_calls:
        for k in range(100):
            x = torch.randn(1 + k % 5, 3, 5 + k % 13, 5 + k // 3, dtype=torch.float64)
            assert_close(fused(x), eager(x))
    assert kernel_calls.bias_count == 200
    assert fused.fusion_report.captures <= 4


def test_changing_attribute_stops_at_recompile_limit():
    fused, eager = make_fused_and_eager_models(
        CustomForwardModel(lambda m, x: m.pair(x) * m.scale, pair=make_conv_prelu())
    )
    for k in range(30):
        fused.scale = eager.scale = k / 7
        assert assert_same_step(fused, eager, make_images(), second_order=False).bias_count == 1
    assert fused.fusion_report.captures <= 9


def test_fused_model_makes_fewer_python_calls_than_eager():
    def count_python_calls(model):
        model(x := make_images())
        events = []
        sys.setprofile(lambda _, event, __: events.append(event))
        model(x)
        sys.setprofile(None)
        return events.count("call")

    fused, eager = make_fused_and_eager_models(Compact().double())
    assert count_python_calls(fused) < count_python_calls(eager)


@each_inplace_option
@pytest.mark.parametrize("half_dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_gradients_under_autocast_are_as_accurate_as_eager(half_dtype, inplace, device):
    """Against float64, each result is as accurate as the eager model's, within a rounding."""
    model = Compact().to(device, memory_format=torch.channels_last)
    for layer in model.body[1::2]:
        nn.init.uniform_(layer.weight, 0.5, 0.9)  # limits the error from a different branch
    exact = copy.deepcopy(model).double()
    fused, eager = make_fused_and_eager_models(model, inplace)
    x = make_images(device, 16).contiguous(memory_format=torch.channels_last)

    def run_step(model, x):
        with torch.autocast(device, half_dtype, enabled=half_dtype is not None):
            out = model(x)
        return out, *torch.autograd.grad(out.double().square().sum(), list(model.parameters()))

    run_step(fused, x.float())  # keeps the trace out of the profile
    with profile_kernels() as kernel_calls:
        actual = run_step(fused, x.float())
    # On the CPU, PyTorch adds the bias before rounding to half precision, so it is not fused.
    assert (kernel_calls.prelu_count, kernel_calls.bias_count) == (
        3,
        0 if half_dtype and device == "cpu" else 3,
    )
    assert kernel_calls.inplace_count == (3 if inplace and half_dtype != torch.float16 else 0)
    assert not any("aten::prelu" in name for name in kernel_calls.names)
    epsilon = torch.finfo(half_dtype or (torch.float16 if device == "cuda" else torch.float32)).eps
    for fused_value, eager_value, reference_value in zip(
        actual, run_step(eager, x.float()), run_step(exact, x), strict=True
    ):
        assert (fused_value.dtype, fused_value.stride()) == (
            eager_value.dtype,
            eager_value.stride(),
        )
        assert (fused_value - reference_value).norm() <= 2 * (
            eager_value - reference_value
        ).norm() + 2 * epsilon * reference_value.norm()


@pytest.mark.parametrize("autocast", [False, True])
def test_half_linear_with_cancelling_bias_is_as_accurate_as_eager(autocast, device):
    layer = nn.Linear(64, 32, device=device).bfloat16()
    x = (120 + torch.randn(256, 64, device=device)).bfloat16()
    layer.bias.data = -(layer.weight.float().sum(1) * 120).bfloat16()
    model = nn.Sequential(layer, nn.PReLU(32, device=device).bfloat16())
    exact = copy.deepcopy(model).double()(x.double())
    fused, eager = make_fused_and_eager_models(model.float() if autocast else model)
    with (
        torch.autocast(device, torch.bfloat16, enabled=autocast),
        profile_kernels() as kernel_calls,
    ):
        fused_error, eager_error = ((m(x) - exact).norm() for m in (fused, eager))
    assert kernel_calls.prelu_count == 1
    assert fused_error <= 1.01 * eager_error


@needs_cuda
@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3, groups=16), nn.ConvTranspose2d(16, 16, 2, 2)],
    ids=["dense", "depthwise", "transposed"],
)
def test_half_convolution_with_cancelling_bias_is_as_accurate_as_eager(layer, layout, cudnn):
    model = nn.Sequential(copy.deepcopy(layer), nn.PReLU(16)).to("cuda", memory_format=layout)
    nn.init.constant_(model[0].weight, 0.125)
    x = (120 + torch.randn(4, 16, 12, 12, device="cuda")).to(memory_format=layout)
    model[0].bias.data -= model[0](x).mean((0, 2, 3)).detach()
    fused, eager = make_fused_and_eager_models(model.bfloat16())
    exact = copy.deepcopy(eager).double()(x.bfloat16().double())
    with torch.backends.cudnn.flags(enabled=cudnn):
        fused_error, eager_error = ((m(x.bfloat16()) - exact).norm() for m in (fused, eager))
    assert fused_error <= 1.05 * eager_error


@needs_cuda
def test_cuda_graph_after_warmup_matches_eager():
    fused, eager = make_fused_and_eager_models(Compact().cuda())
    x, side_stream, graph = make_images("cuda").float(), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    @torch.backends.cudnn.flags(enabled=True, deterministic=True)
    def run(model):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            out = model(x)
        return out.detach(), *torch.autograd.grad(out.sum(), list(model.parameters()))

    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        run(fused)
    with torch.cuda.graph(graph, stream=side_stream):
        recorded = run(fused)
    assert all(record.layers for record in fused.fusion_report)
    x.normal_()
    graph.replay()
    assert_close(recorded, run(fused))
    assert_close(recorded[0], run(eager)[0], atol=0.05, rtol=0.05)


def test_fuse_is_repeatable_and_rejects_non_modules():
    model = make_conv_prelu(nn.Tanh())
    assert fuse(model) is model
    assert fuse(model, inplace=True) is model
    assert assert_same_step(model, copy.deepcopy(model), make_images()).inplace_count == 1
    with pytest.raises(TypeError, match=r"model is a list; expected a torch\.nn\.Module"):
        fuse([model])
