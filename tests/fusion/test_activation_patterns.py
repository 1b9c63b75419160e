"""The activations after and before a norm, and drop-path between a norm and a sum."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.ops import stochastic_depth

from tests.support.fused import (
    assert_one_kernel,
    assert_same_step,
    make_fused_and_eager_models,
    make_images,
    make_norm_model,
)

ACTIVATIONS = {
    "ReLU6": nn.ReLU6(inplace=True),
    "relu6": F.relu6,
    "Hardswish": nn.Hardswish(),
    "SiLU": nn.SiLU(),
    "SiLU in place": nn.SiLU(inplace=True),
    "GELU": nn.GELU(),
    "tanh GELU": nn.GELU("tanh"),
    "ELU": nn.ELU(0.5, inplace=True),
    "elu_": lambda x: F.elu_(x, 2.0),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_after_norm_and_sum_uses_one_kernel(name, device):
    if (name, device) == ("Hardswish", "cuda"):
        pytest.skip("PyTorch's float64 kernel has a float32 constant")
    function = ACTIVATIONS[name]
    model = make_norm_model(lambda m, x: m.function(m.norm(m.conv(x)) + x), function=function)
    assert_one_kernel(model, 3 * make_images(device), 4)


@pytest.mark.parametrize(
    "function", [nn.Hardtanh(), partial(F.hardtanh, min_val=0), lambda x: F.elu_(x, 1.0, 2.0)]
)
def test_activation_with_other_settings_is_not_fused(function):
    model = make_norm_model(lambda m, x: m.function(m.norm(x)), function=function)
    assert_one_kernel(model, 3 * make_images(), 1)


@pytest.mark.parametrize("norm", ["batch", "instance, tracking", "three groups"])
@pytest.mark.parametrize("name", ["relu", "act", "leaky"])
def test_activation_before_norm_uses_one_kernel(name, norm, device):
    def forward(m, x):
        return m.norm(getattr(m, name)(m.conv(x)))

    assert_one_kernel(make_norm_model(forward, norm, leaky=nn.LeakyReLU()), make_images(device), 3)


def mutate_before_norm(m, x):
    h = m.conv(x)
    view = h[:1]
    return m.norm(m.relu(h)) * view


@pytest.mark.parametrize(
    ("forward_function", "layer_count"),
    [
        (mutate_before_norm, 1),
        (lambda m, x: m.norm(F.silu(x)), 1),
        (lambda m, x: m.norm(x.relu()).relu(), 2),
        (lambda m, x: m.norm(x.relu()) + x, 2),
    ],
)
def test_activation_before_norm_that_does_not_fit_runs_alone(forward_function, layer_count):
    assert_one_kernel(make_norm_model(forward_function), make_images(), layer_count)


def drop_path(x):
    mask = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(0.6)
    return x * mask.div_(0.6)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("norm", ["batch", "one group"])
@pytest.mark.parametrize("function", [drop_path, partial(stochastic_depth, p=0.4, mode="row")])
def test_drop_path_between_norm_and_sum_uses_one_kernel(function, norm, layout, device):
    model = make_norm_model(lambda m, x: m.act(function(m.norm(m.conv(x))) + x), norm)
    fused, eager = make_fused_and_eager_models(model.to(device, memory_format=layout))
    x = torch.randn(9, 3, 5, 6, device=device, dtype=torch.float64).to(memory_format=layout)
    for training in True, False:
        kernel_calls = assert_same_step(fused.train(training), eager.train(training), x)
        assert (kernel_calls.norm_count, kernel_calls.prelu_count) == (1, 0)
        assert len(fused.fusion_report[0].layers) == 4


def test_trainable_sample_scale_is_not_fused():
    model = make_norm_model(lambda m, x: m.norm(x) * x.mean((1, 2, 3), True) + x)
    assert_one_kernel(model, make_images(), 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_drop_path_over_many_tiles_matches_float64(dtype, layout, device):
    tensors = [torch.randn(37, 24, 19, 20, device=device).to(dtype) for _ in range(2)]
    scale = (torch.arange(37, device=device) % 3).view(-1, 1, 1, 1)
    model = make_norm_model(lambda m, x: m.wide(x) * m.scale + x, wide=nn.BatchNorm2d(24))
    model.register_buffer("scale", scale.double())
    results = []
    for variant, each in zip(
        make_fused_and_eager_models(model), (dtype, torch.float64), strict=True
    ):
        x, grad = (tensor.to(each, memory_format=layout).detach() for tensor in tensors)
        out = variant.to(device, each)(x.requires_grad_())
        results.append((out, *torch.autograd.grad(out, [x, *variant.wide.parameters()], grad)))
    assert "PaddleNorm" in results[0][0].grad_fn.name()
    for actual, expected in zip(*results, strict=True):
        tolerance = max(2 * torch.finfo(dtype).eps, 1e-5) * expected.abs().max().item()
        assert_close(actual.double(), expected, rtol=0, atol=tolerance)
