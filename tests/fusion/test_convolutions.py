"""Convolutions that `fuse` and the backend give to our kernels, or fold."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.fused import (
    compile_without_inductor,
    force_memory_format,
    make_fused_and_eager_models,
    make_prelu,
    profile_kernels,
    randomize_state,
    run_training_step,
)
from torch_paddle_ops.backend import compile_graph
from torch_paddle_ops.graph.layout import convolution_costs
from torch_paddle_ops.graph.layout.implementations import Folding, Kernel, list_implementations

pytestmark = pytest.mark.usefixtures("exact_convolutions", "forced_implementations")
DTYPES = {"cpu": torch.float64, "cuda": torch.float32}
TOLERANCES = {"cpu": {"rtol": 1e-8, "atol": 1e-8}, "cuda": {"rtol": 2e-3, "atol": 2e-3}}
DEPTHWISE, DIRECT = "paddle_ops::depthwise_forward", "paddle_ops::direct_convolution"


@pytest.fixture
def forced_implementations():
    """Takes a kernel wherever there is one, and otherwise the last folding by at most 4."""

    def choose_implementation(layer, has_host_cost):
        candidates = list_implementations(layer)
        kernels = [each for each in candidates if isinstance(each, Kernel)]
        foldings = [each for each in candidates if isinstance(each, Folding) and each[0] <= 4]
        return convolution_costs.Choice(layer, next(iter(kernels + foldings[::-1]), None))

    patch = mock.patch.object(convolution_costs, "choose_implementation", choose_implementation)
    with patch, force_memory_format("channels_last"):
        yield


class SpeechBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv1d(3, 8, 1), make_prelu(1), nn.GroupNorm(1, 8)),
            *(nn.Conv1d(8, 8, 3, padding=2, dilation=2, groups=8), make_prelu(1)),
            *(nn.GroupNorm(1, 8), nn.Conv1d(8, 3, 1)),
        )
        self.decoder = nn.ConvTranspose1d(3, 1, 4, 2, 2)

    def forward(self, x):
        return self.decoder(torch.cat([x + self.layers(x), x], 2).sigmoid())


class ContextBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(inplace=True))
        self.local = nn.Conv2d(4, 4, (1, 3), padding="same", groups=4, bias=False)
        self.context = nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4)
        self.tail = nn.Sequential(nn.BatchNorm2d(8), make_prelu(8), nn.Conv2d(8, 6, 1, groups=2))

    def forward(self, x):
        x = self.stem(x)
        return self.tail(torch.cat([self.local(x), self.context(x)], 1)).tanh_()


def make_volume_network():
    return nn.Sequential(
        *(nn.Conv3d(1, 4, 3, 2, 1), nn.InstanceNorm3d(4), make_prelu(1)),
        *(nn.ConvTranspose3d(4, 2, 3, 2, 1, 1), nn.Conv3d(2, 1, 3, padding=1)),
    )


def make_pooling_network():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 5, groups=4), nn.Conv2d(4, 2, 1))


# Each with its input's shape, and its counts of depthwise and of other convolutions.
NETWORKS = {
    "speech": (SpeechBlock, (2, 3, 21), 1, 3),
    "context": (ContextBlock, (2, 3, 10, 16), 2, 2),
    "odd-width": (ContextBlock, (2, 3, 9, 13), 2, 2),
    "volume": (make_volume_network, (2, 1, 4, 6, 8), 0, 3),
    "pooling": (make_pooling_network, (2, 3, 5, 5), 1, 2),
}
each_network = pytest.mark.parametrize("name", NETWORKS)
each_format = pytest.mark.parametrize("is_channels_last", [False, True])


def make_network(name, device, is_channels_last=False, dtype=None):
    build, shape, _, _ = NETWORKS[name]
    model = build().to(device, dtype or DTYPES[device])
    x = torch.randn(shape).to(device, dtype or DTYPES[device])
    if is_channels_last and x.dim() > 3:
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        return model.to(memory_format=layout), x.to(memory_format=layout)
    return model, x.mT.contiguous().mT if is_channels_last else x


def get_gradient_strides(results):
    return [gradient.squeeze().stride() for gradient in results["first"][1:]]


@each_network
@each_format
def test_training_step_matches_eager(device, name, is_channels_last):
    model, x = make_network(name, device, is_channels_last)
    fused, eager = make_fused_and_eager_models(model)
    with profile_kernels() as kernel_calls:
        actual = run_training_step(fused, x)
    expected = run_training_step(eager, x)
    assert_close(actual, expected, **TOLERANCES[device])
    assert get_gradient_strides(actual) == get_gradient_strides(expected)
    # The eager strides of these outputs, which have size-1 dimensions, could not be restored.
    if not (is_channels_last and name in ("volume", "pooling")):
        assert kernel_calls.names.count(DEPTHWISE) == NETWORKS[name][2]
        assert fused.fusion_report.counts["convolutions"] == NETWORKS[name][2:]
        assert kernel_calls.names.count("Regroup") >= NETWORKS[name][3]


@each_network
@each_format
def test_inference_spreads_no_nan(device, name, is_channels_last):
    model, x = make_network(name, device, is_channels_last)
    fused, eager = make_fused_and_eager_models(model.eval())
    x[0, 0, ..., 0] = torch.nan
    with torch.no_grad(), profile_kernels() as kernel_calls:
        actual = fused(x)
    expected = eager.cpu()(x.cpu()).to(device)
    assert_close(actual, expected, equal_nan=True, **TOLERANCES[device])
    assert actual.stride() == eager.to(device)(x).stride()
    assert DIRECT in kernel_calls.names


def make_depthwise(kernel_size=3, padding=1, **options):
    return nn.Conv2d(8, 8, kernel_size, padding=padding, groups=8, **options)


def make_norm(**options):
    return nn.BatchNorm2d(8, **options)


class Branch(nn.Sequential):
    """Its first layers' result has a second user."""

    def forward(self, x):
        x = self[0](x)
        return self[1](x) + x


# Each with its counts of calls that include norms, and of norms that remain.
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: [make_norm(), make_prelu(8), make_depthwise(), make_norm(), nn.ReLU()], (1, 0)),
        (lambda: [make_norm(affine=False), nn.LeakyReLU(0.3), make_depthwise(stride=2)], (1, 0)),
        (lambda: [make_depthwise((2, 3), 2, dilation=2), make_norm(), make_prelu(1)], (1, 0)),
        (
            lambda: [make_depthwise(), make_norm(eps=1), make_depthwise(), make_norm()],
            (2, 0),
        ),
        (lambda: [make_norm(), make_depthwise(), make_prelu(8)], (0, 1)),
        (lambda: [nn.InstanceNorm2d(8), make_depthwise(), make_norm()], (0, 2)),
        (lambda: [make_norm(), make_depthwise(5), make_norm()], (0, 2)),
        (lambda: [Branch(make_norm(), nn.Sequential(make_depthwise(bias=False)))], (0, 1)),
    ],
)
def test_inference_applies_adjacent_norms_in_depthwise_kernel(device, build, expected):
    layers = build()
    model = nn.Sequential(nn.Conv2d(3, 8, 1), *layers, nn.Conv2d(8, 2, 1))
    with torch.no_grad():
        randomize_state(model.to(device, DTYPES[device]).eval())
    layers[-1].train(isinstance(layers[0], nn.InstanceNorm2d))
    fused, eager = make_fused_and_eager_models(model)
    x = 3 * torch.randn(2, 3, 7, 9).to(device, DTYPES[device])
    with torch.no_grad(), profile_kernels() as kernel_calls:
        actual = fused(x)
    assert_close(actual, eager(x).detach(), check_stride=True, **TOLERANCES[device])
    call_count = kernel_calls.names.count("paddle_ops::depthwise_with_norms")
    assert (call_count, kernel_calls.norm_count) == expected


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("mismatched", ["weight", "bias"])
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_mismatched_dtype_raises_as_in_eager(device, groups, mismatched, grad_enabled):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=groups), nn.BatchNorm2d(4)).to(device)
    parameter = getattr(model[0], mismatched)
    parameter.data = parameter.data.bfloat16()
    for variant in make_fused_and_eager_models(model):
        with torch.set_grad_enabled(grad_enabled), pytest.raises(RuntimeError, match="type"):
            variant(torch.randn(2, 4, 6, 8, device=device))


def test_frozen_layer_spreads_no_nan(device):
    model = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 1, groups=2))
    fused, eager = make_fused_and_eager_models(model.to(device, DTYPES[device]))
    x = torch.randn(1, 2, 4, 16).to(device, DTYPES[device])
    fused(x)
    x[0, 0, 0, 5] = torch.nan
    assert fused.requires_grad_(False)(x).isnan().cpu().equal(eager.cpu()(x.cpu()).isnan())


@each_network
def test_autocast_error_is_no_larger_than_eager(device, name):
    def compute_error(model):
        with torch.autocast(device, torch.bfloat16):
            out = model(x)
        actual = out, *torch.autograd.grad(out.float().square().sum(), [*model.parameters()])
        pairs = zip(actual, expected, strict=True)
        return out.dtype, sum((a.double() - b).square().sum() for a, b in pairs).sqrt()

    model, x = make_network(name, device, dtype=torch.float32)
    x = torch.randn(16, *x.shape[1:], device=device)
    fused, eager = make_fused_and_eager_models(model)
    out = eager.double()(x.double())
    expected = out, *torch.autograd.grad(out.square().sum(), [*eager.parameters()])
    (dtype, error), (eager_dtype, eager_error) = map(compute_error, (fused, eager.float()))
    assert dtype == eager_dtype
    assert error < 2 * eager_error  # both are sums of a few random roundings


@each_network
def test_varying_sizes_match_eager(device, name):
    model, x = make_network(name, device)
    fused, eager = make_fused_and_eager_models(model)
    for extra in 0, 3, 8, 5:
        sample = torch.randn(2 + extra, *x.shape[1:-1], x.shape[-1] + extra).to(x)
        actual, expected = (run_training_step(each, sample, False) for each in (fused, eager))
        assert_close(actual, expected, **TOLERANCES[device])


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in NETWORKS), ("speech", True)]
)
def test_backend_matches_eager(device, name, dynamic):
    torch.compiler.reset()
    model, x = make_network(name, device)
    backend = compile_graph if device == "cuda" and not dynamic else compile_without_inductor
    compiled = torch.compile(model, backend=backend, dynamic=dynamic)
    expected = torch.autograd.grad(model(x).sin().sum(), [*model.parameters()])
    with profile_kernels() as kernel_calls:
        actual = torch.autograd.grad(compiled(x).sin().sum(), [*model.parameters()])
    assert_close(actual, expected, **TOLERANCES[device])
    assert kernel_calls.names.count("paddle_ops::depthwise_backward") == NETWORKS[name][2]
