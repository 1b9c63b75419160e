"""Graph regions that run in a different memory format from the eager model."""

import copy
import json
import random
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tests.support.fused import (
    CustomForwardModel,
    assert_same_step,
    force_memory_format,
    make_fused_and_eager_models,
    make_prelu,
    profile_kernels,
    randomize_state,
)
from torch_paddle_ops.graph.layout import cost_model
from torch_paddle_ops.nn import NormPReLU

pytestmark = pytest.mark.usefixtures("exact_convolutions")
CHANNELS_LAST_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}
FORMAT_NAMES = ["channels_last", "contiguous"]
# In float64 a convolution on CUDA is never channels-last.
DTYPES = {"cpu": torch.float64, "cuda": torch.float32}


def to_opposite_format(name, model, x):
    layout = CHANNELS_LAST_BY_RANK[x.dim()] if name == "contiguous" else torch.contiguous_format
    x = x.to(DTYPES[x.device.type], memory_format=layout, copy=True)
    return model.to(x.device, x.dtype, memory_format=layout), x


def run_step(model, x, second_order=False):
    """Returns the outputs, the gradients of the inputs and of the outputs, and their strides."""
    torch.manual_seed(1)
    x = x.detach().clone().requires_grad_()
    outputs = model(x)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    loss, grad_inputs = sum(out.sin().sum() for out in outputs), [x, *model.parameters()]
    gradients = torch.autograd.grad(
        loss, grad_inputs + outputs, allow_unused=True, create_graph=second_order
    )
    values = {"outputs": outputs, "first": gradients, "state": copy.deepcopy(model.state_dict())}
    if second_order:
        values["second"] = torch.autograd.grad(
            gradients[0].square().sum(), grad_inputs, allow_unused=True
        )
    strides = [out.stride() for out in outputs]
    strides += [
        grad.squeeze().stride() for grad in gradients[: len(grad_inputs)] if grad is not None
    ]
    return values | {"strides": strides, "random": torch.rand(1, device=x.device)}


def count_copies(model, x):
    """Returns the number of memory format conversions in one call."""
    with profile_kernels() as kernel_calls:
        model(x.detach().clone().requires_grad_())
    return kernel_calls.names.count("Reformat")


def compare_and_count_copies(name, model, x, second_order=True):
    """Compares the fused and eager models, and returns the fused model's copy count."""
    model, x = to_opposite_format(name, model, x)
    fused, eager = make_fused_and_eager_models(model, inplace=True)
    tolerance = 1e-9 if x.dtype == torch.float64 else 2e-3
    with force_memory_format(name):
        actual = run_step(fused, x, second_order)
        assert_close(actual, run_step(eager, x, second_order), rtol=tolerance, atol=tolerance)
        assert fused.fusion_report.captures == 1, fused.fusion_report
        return count_copies(fused, x)


def make_input(device="cpu", shape=(2, 3, 6, 6)):
    return torch.randn(shape, dtype=torch.float64).to(device)


def run_all_op_kinds(m, x):
    h = m.act(m.norm(m.conv(x)))
    h = F.silu(h * h.mean((2, 3), keepdim=True).sigmoid() - m.group(h), inplace=True)
    low = F.max_pool2d(h, 2) + F.avg_pool2d(h, 2) * F.adaptive_avg_pool2d(h, 1)
    high = F.interpolate(F.dropout2d(low), scale_factor=2.0, mode="bilinear")
    return m.up(F.pad(torch.cat([high, h], 1), (1, 0)))


def mutate_through_view(m, x):
    h = m.conv(x)
    before = m.other(h.tanh() * 2)
    h[:, 0].mul_(3)
    return before + h


def mutate_after_view(m, x):
    h = m.conv(x)
    view = h[0]
    h += x
    return m.other(h) + view


def mutate_region_input(m, x):
    x = x * 2
    first = m.conv(x.tanh()) + x
    x += first
    return m.other(x.tanh()) + x


def mutate_in_statement(m, x):
    h = m.conv(x)
    h.mul_(2)
    return m.other(h)


def mutate_in_no_grad(m, x):
    h = m.conv(x)
    with torch.no_grad():
        h += x
    return h


def read_in_no_grad(m, x):
    with torch.no_grad():
        gate = m.conv(x).sigmoid()
    return m.conv(x) * gate


def mutate_pooled_value(m, x):
    h = F.adaptive_avg_pool2d(m.conv(x), 1) * 2
    flat = h.flatten(1)
    h += 1
    h[0].mul_(2)
    return flat


# Each forward, with its expected copy count for inputs, weights and outputs.
CASES = {
    "all op kinds": (run_all_op_kinds, 4),
    "residual block": (lambda m, x: m.act(m.other(m.relu(m.norm(m.conv(x)))) + x), 4),
    "weight used twice": (lambda m, x: m.conv(m.conv(x).tanh()), 3),
    "computed weight": (lambda m, x: F.conv2d(m.conv(x), m.other.weight * 2), 4),
    "pooled result": (lambda m, x: F.adaptive_avg_pool2d(m.conv(x), 1).flatten(1), 2),
    "NormPReLU": (lambda m, x: m.other(m.norm_prelu(m.conv(x))), 4),
    "dropout": (lambda m, x: m.other(F.dropout(m.conv(x))), 6),
    "value returned and read": (lambda m, x: (h := m.act(m.conv(x)), m.other(h)), 6),
    "value returned twice": (lambda m, x: (h := m.conv(x), h, h.mT), 3),
    "mutation through a view": (mutate_through_view, None),
    "mutation after a view": (mutate_after_view, None),
    "mutation to the input": (mutate_region_input, None),
    "mutation in a statement": (mutate_in_statement, None),
    "mutation without gradients": (mutate_in_no_grad, 3),
    "read without gradients": (read_in_no_grad, 3),
    "mutation to a pooled value": (mutate_pooled_value, None),
}


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("case", CASES)
def test_region_copies_only_inputs_and_outputs(case, name, device):
    forward_function, expected = CASES[case]
    model = CustomForwardModel(forward_function, norm=nn.BatchNorm2d(3), group=nn.GroupNorm(1, 3))
    model.norm_prelu = NormPReLU(nn.InstanceNorm2d(3), make_prelu())
    model.up = nn.ConvTranspose2d(6, 3, 2, 2)
    count = compare_and_count_copies(name, model, make_input(device))
    assert count == expected or (expected is None and count > 0)


def test_view_of_region_output_matches_eager(device):
    model = CustomForwardModel(lambda m, x: m.other(m.act(m.conv(x)).view(2, 3, 4, 9)).view(-1))
    assert compare_and_count_copies("channels_last", model, make_input(device)) == 6


def get_aten_input_strides(model, x, path):
    """Returns the input strides of the ATen calls that must keep the eager memory format."""
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
        model(x).sin().sum().backward()
    profile.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    sensitive_events = (e for e in events if re.match(r"aten::.*(_norm|avg_pool)", e["name"]))
    return sorted((e["name"], e["args"]["Input Strides"][:2]) for e in sensitive_events)


@pytest.mark.parametrize(
    "layer", [nn.GroupNorm(1, 3), nn.InstanceNorm2d(3), nn.AvgPool2d(3, 1, padding=1)], ids=str
)
def test_format_sensitive_aten_kernels_get_eager_strides(layer, device, tmp_path):
    """A norm with so small a spatial size is not fused."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1), copy.deepcopy(layer), nn.Conv2d(3, 3, 1)).double()
    fused, eager = make_fused_and_eager_models(model.to(device))
    x = make_input(device, (1, 3, 1, 3))
    with force_memory_format("channels_last"):
        assert count_copies(fused, x) == 6
        x, path = x.requires_grad_(), tmp_path / "trace.json"
        assert (
            get_aten_input_strides(fused, x, path) == get_aten_input_strides(eager, x, path) != []
        )


def test_parameter_gradients_keep_strides_and_order(device):
    depthwise = nn.Conv2d(4, 4, 3, groups=4)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), make_prelu(4), depthwise, nn.Conv2d(4, 2, 1))
    logs = []
    for variant in make_fused_and_eager_models(model.to(device)):
        logs.append(log := [])
        for name, p in variant.named_parameters():
            if p.dim() > 1:
                p.register_hook(
                    lambda grad_output, name=name, log=log: log.append((name, grad_output.stride()))
                )
        with force_memory_format("channels_last"):
            variant(torch.ones(2, 1, 6, 6, device=device)).sum().backward()
            assert (
                count_copies(variant, torch.ones(2, 1, 6, 6, device=device))
                == (4, 0)[len(logs) - 1]
            )
        assert all(p.grad.stride() == p.stride() for p in variant.parameters())
    assert logs[0] == logs[1]


def test_region_under_autocast_merges_copies_with_casts(device):
    model = CustomForwardModel(
        lambda m, x: m.conv(m.other(m.conv(x)).relu()), conv=nn.Conv2d(3, 3, 3, 1, 1)
    )
    fused, eager = make_fused_and_eager_models(model.float().to(device))
    x = make_input(device).float()
    with force_memory_format("channels_last"), torch.autocast(device, torch.bfloat16):
        assert_close(run_step(fused, x), run_step(eager, x), rtol=0.03, atol=0.2)
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            fused(x.requires_grad_())
    events = (e for e in profile.function_events if e.name == "aten::_to_copy")
    large = [e for e in events if len(e.input_shapes[0]) == 4]
    assert len(large) == 4  # the input, two weights and the result


def test_region_supports_dynamic_sizes_and_inference_mode(device):
    model = CustomForwardModel(lambda m, x: m.other(F.max_pool2d(m.relu(m.norm(m.conv(x))), 2)))
    model.norm = nn.InstanceNorm2d(3)
    fused, eager = make_fused_and_eager_models(model.to(device))
    with force_memory_format("channels_last"):
        for size in 6, 8, 12, 2:
            x = make_input(device, (2, 3, size, size))
            assert_close(run_step(fused, x), run_step(eager, x))
            assert count_copies(fused, x) == 4
        assert fused.fusion_report.captures == 3  # static sizes, dynamic sizes, and a 1 × 1 output
        with torch.inference_mode():
            assert_close(fused(x := make_input(device)), eager(x), check_stride=True)


def test_cost_model_guards_dynamic_sizes():
    model = nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(6))).double()
    fused, eager = make_fused_and_eager_models(model)
    cost_model_patch = mock.patch.multiple(
        cost_model, supports_channels_last=lambda *_: True, COPY_COST=0, LAYER_COST=6000
    )
    with cost_model_patch:
        for size, count in (4, 0), (5, 0), (12, 8), (13, 8), (6, 0):
            x = make_input(shape=(2, 8, size, size))
            assert_close(run_step(fused, x), run_step(eager, x))
            assert count_copies(fused, x) == count
    assert fused.fusion_report.captures == 3  # static sizes, small dynamic sizes and large ones


def test_cost_model_accepts_dynamic_group_count():
    def run_modulated_conv(m, x):
        batch_size = len(x)
        weight = m.other.weight * x.mean((2, 3)).view(batch_size, 1, 3, 1, 1)
        merged = x.reshape(1, batch_size * 3, *x.shape[2:])
        out = F.conv2d(merged, weight.flatten(0, 1), stride=[1], padding="same", groups=batch_size)
        return m.act(out.reshape(x.shape))

    fused, eager = make_fused_and_eager_models(CustomForwardModel(run_modulated_conv))
    with mock.patch.multiple(
        cost_model, supports_channels_last=lambda *_: True, COPY_COST=0, LAYER_COST=0
    ):
        for batch_size in 2, 4, 5:
            assert (
                assert_same_step(fused, eager, make_input(shape=(batch_size, 3, 6, 6))).prelu_count
                == 1
            )
    assert fused.fusion_report.captures == 2


def test_region_with_batched_gradients_matches_eager():
    fused, eager = make_fused_and_eager_models(
        CustomForwardModel(lambda m, x: m.other(m.conv(x).tanh()))
    )
    x = make_input(shape=(1, 3, 2, 2))
    with force_memory_format("channels_last"):
        jacobians = [
            torch.autograd.functional.jacobian(m, x, vectorize=True) for m in (fused, eager)
        ]
        assert count_copies(fused, x) == 4
    assert_close(*jacobians)


def test_cpu_keeps_model_format():
    """The cost model is replaced by one that always chooses channels-last."""
    model = CustomForwardModel(lambda m, x: m.other(m.act(m.conv(x)))).float()
    with (
        torch.autocast("cpu"),
        mock.patch.object(cost_model, "choose_format", return_value="channels_last"),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("torch.backends.cudnn.is_available", return_value=True),
    ):
        assert (
            count_copies(make_fused_and_eager_models(copy.deepcopy(model))[0], make_input().float())
            == 0
        )
        with mock.patch.object(cost_model, "supports_channels_last", return_value=True):
            assert count_copies(make_fused_and_eager_models(model)[0], make_input().float()) == 4


# Unobservable strides outside any region.


@pytest.mark.parametrize(
    ("forward_function", "is_copied"),
    [
        (
            lambda m, h: m.conv(torch.cat([F.max_pool2d(h.abs(), 2), F.avg_pool2d(h, 2).tanh()])),
            False,
        ),
        (lambda m, h: m.conv(m.second(h * 2)), False),
        (lambda m, h: h.mean((2, 3)), False),
        (lambda m, h: h.tanh(), True),
        (lambda m, h: m.conv(F.dropout(h)), True),
        (lambda m, h: m.conv(F.avg_pool2d(h, 3, padding=1)), True),
    ],
)
def test_norm_output_is_copied_only_if_strides_are_observable(forward_function, is_copied, device):
    norms = {"norm": nn.InstanceNorm2d(3), "second": nn.BatchNorm2d(3)}
    model = CustomForwardModel(lambda m, x: forward_function(m, m.norm(x)), **norms)
    fused, eager = make_fused_and_eager_models(model.to(device, memory_format=torch.channels_last))
    x = make_input(device).contiguous(memory_format=torch.channels_last)
    assert_same_step(fused, eager, x)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        fused(x.requires_grad_())
    call = next(e for e in profile.function_events if e.name == "paddle_ops::norm_forward")
    assert call.concrete_inputs[13] is is_copied


@pytest.mark.parametrize(
    ("forward_function", "shape"),
    [
        (lambda m, x: m.linear(m.batch(x.transpose(1, 2)).transpose(1, 2).relu()), (2, 5, 3)),
        (lambda m, x: m.sequence(m.act(m.batch(x.transpose(1, 2)))), (2, 5, 3)),
        (lambda m, x: m.plane(x).relu(), (2, 1, 5, 5)),
        (lambda m, x: m.plane(x.permute(0, 3, 1, 2)).amax((2, 3)), (2, 5, 5, 1)),
    ],
)
def test_norm_with_ambiguous_strides_matches_eager(forward_function, shape, device):
    layers = {"batch": nn.BatchNorm1d(3), "plane": nn.GroupNorm(1, 1)}
    model = CustomForwardModel(
        forward_function, linear=nn.Linear(3, 4), sequence=nn.Conv1d(3, 4, 1), **layers
    )
    assert (
        assert_same_step(
            *make_fused_and_eager_models(model.to(device)), make_input(device, shape)
        ).norm_count
        == 1
    )


def test_view_of_1x1_norm_output_matches_eager(device):
    model = CustomForwardModel(
        lambda m, x: m.norm(x.transpose(0, 1)).flatten(1), norm=nn.BatchNorm2d(3)
    )
    assert_same_step(
        *make_fused_and_eager_models(model.to(device)), make_input(device, (3, 5, 1, 1))
    )


def test_single_channel_norm_with_incorrect_fake_strides_matches_eager():
    model = CustomForwardModel(
        lambda m, x: m.norm(F.interpolate(x, scale_factor=2.0)), norm=nn.BatchNorm2d(1)
    )
    x = make_input(shape=(2, 1, 4, 5)).to(memory_format=torch.channels_last)
    assert assert_same_step(*make_fused_and_eager_models(model), x).norm_count == 1


# Random graphs.


class RandomGraph(nn.Module):
    """Each step reads earlier values, which all have one shape, and appends its output."""

    def __init__(self, rng, channels, rank):
        super().__init__()
        self.steps, self.layers = [], nn.ModuleList()
        for count in range(1, rng.randint(6, 12)):
            kind = "convolution" if count == 1 else rng.choice(list(STEPS))
            self.layers.append(draw_layer(rng, kind, channels, rank))
            latest = count - 1 if rng.random() < 0.7 else rng.randrange(count)
            self.steps.append((STEPS[kind], latest, rng.randrange(count)))
        self.output_indices = [-1, *rng.sample(range(1, count), rng.choice([0, 0, 1, 2]))]

    def forward(self, x):
        values = [x]
        for layer, (run, first, second) in zip(self.layers, self.steps):  # noqa: B905
            values.append(run(layer, values[first], values[second]))
        return [values[index] for index in self.output_indices]


def draw_layer(rng, kind, channels, rank):
    def get_layer_class(name):
        return getattr(nn, f"{name}{rank - 2}d")

    size = rng.choice([1, 3])
    kinds = get_layer_class("Conv"), get_layer_class("Conv"), get_layer_class("ConvTranspose")
    groups, input_multiplier = rng.choice([1, 1, channels]), 2 if kind == "concatenation" else 1
    convolution = rng.choice(kinds)(
        channels * input_multiplier, channels, size, 1, size // 2, groups=groups
    )
    norms = (
        get_layer_class("BatchNorm"),
        get_layer_class("InstanceNorm"),
        lambda c: nn.GroupNorm(1, c),
    )
    if kind in ("norm", "block"):
        return nn.Sequential(convolution, randomize_state(rng.choice(norms)(channels)))
    if kind == "pool":
        pool = rng.choice(
            [
                get_layer_class("MaxPool")(1),
                get_layer_class("AvgPool")(1),
                get_layer_class("AvgPool")(3, 1, 1),
            ]
        )
        return nn.Sequential(nn.Upsample(scale_factor=3), pool, get_layer_class("AvgPool")(3))
    if kind == "gate":
        return nn.Sequential(get_layer_class("AdaptiveAvgPool")(1), convolution, nn.Sigmoid())
    if kind == "activation":
        torch_activations = (
            nn.GELU(),
            nn.Hardswish(),
            nn.ReLU6(),
            nn.Mish(),
            nn.Softplus(),
            nn.Softmax(1),
        )
        return rng.choice(
            [
                make_prelu(channels),
                make_prelu(1),
                nn.Dropout(),
                get_layer_class("Dropout")(),
                *torch_activations,
            ]
        )
    return convolution


def mutate_slice(layer, a, b):
    h = layer(a)
    earlier = h + 1
    h[:1] += 1
    return earlier + h


STEPS = {
    **dict.fromkeys(("convolution", "norm", "pool", "activation"), lambda layer, a, b: layer(a)),
    "block": lambda layer, a, b: layer(a).add_(b).relu_(),
    "sum": lambda layer, a, b: a + b,
    "product": lambda layer, a, b: a.tanh() * b,
    "gate": lambda layer, a, b: layer(b) * a,
    "concatenation": lambda layer, a, b: layer(torch.cat([a, b], 1)),
    "transposition": lambda layer, a, b: layer(a.mT).mT,
    "reflection": lambda layer, a, b: layer(F.pad(a, (0, 0) * (a.dim() - 2), "replicate")),
    "write": mutate_slice,
}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--cases") // 20))


def test_random_graph_matches_eager(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    channels, spatial_shape = (
        rng.choice([1, 4, 4, 4]),
        rng.choice([(4, 5), (4, 5), (1, 6), (3, 2, 4)]),
    )
    x = make_input(device, (rng.choice([2, 3]), channels, *spatial_shape))
    model = RandomGraph(rng, channels, x.dim()).to(device, x.dtype)
    for module in model.modules():
        if rng.random() < 0.05:
            module.to(memory_format=CHANNELS_LAST_BY_RANK[x.dim()])
    model, x = to_opposite_format(name := rng.choice(FORMAT_NAMES), model, x)
    fused, eager = make_fused_and_eager_models(model, inplace=rng.random() < 0.5)
    with force_memory_format(name):
        actual, expected = run_step(fused, x), run_step(eager, x)
    tolerance = 1e-8 if x.dtype == torch.float64 else 2e-3
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert fused.fusion_report.captures == 1
