"""A convolution's bias with no norm or PReLU after it."""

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
    make_images,
    profile_kernels,
)
from torch_paddle_ops.graph import node_patterns
from torch_paddle_ops.graph.patterns import bias as bias_pattern


@pytest.fixture
def _mock_gpu_heuristics(exact_convolutions):
    """Simulates large tensors on a GPU, where cuDNN adds the bias in a second pass."""
    with (
        mock.patch.object(node_patterns, "adds_bias_after_rounding", return_value=True),
        mock.patch.object(bias_pattern, "MIN_ELEMENT_COUNT", 0),
    ):
        yield


def add_in_place(m, x):
    h = m.conv(x)
    h += x
    return m.relu(h)


def mutate_bias_and_output(m, x):
    h = m.conv(x)
    m.conv.bias.data.add_(1)
    h[0].mul_(2)
    return h


# Each forward, with its expected kernel count. Every kernel call receives a bias.
CASES = {
    "alone": (lambda m, x: m.conv(x), 1),
    "ReLU": (lambda m, x: m.other(m.relu(m.conv(x))), 2),
    "LeakyReLU": (lambda m, x: F.leaky_relu(m.conv(x), -0.5), 1),
    "LeakyReLU in place": (lambda m, x: m.other(F.leaky_relu(m.conv(x), 0.2, True)), 2),
    "mutated LeakyReLU": (lambda m, x: F.leaky_relu(m.conv(x), 0.2).mul_(2), 1),
    "SiLU": (lambda m, x: F.silu(m.conv(x), inplace=True), 1),
    "sum": (lambda m, x: x + m.conv(x), 1),
    "sum of two": (lambda m, x: (m.conv(x) + m.other(x)).relu(), 2),
    "in place": (add_in_place, 1),
    "two users": (lambda m, x: (h := m.conv(x)).relu() * h / h.size(2), 1),
    "later mutations": (mutate_bias_and_output, 1),
}


@pytest.mark.usefixtures("_mock_gpu_heuristics")
@pytest.mark.parametrize("memory_format", [None, "channels_last"])
@pytest.mark.parametrize("name", CASES)
def test_bias_fuses_with_sum_and_relu(name, memory_format, device):
    forward_function, count = CASES[name]
    fused, eager = make_fused_and_eager_models(CustomForwardModel(forward_function).to(device))
    x = make_images(device)
    with force_memory_format(memory_format):
        kernel_calls = assert_same_step(fused, eager, x)
    assert (
        kernel_calls.norm_count,
        kernel_calls.bias_count,
        kernel_calls.names.count("PaddleNorm"),
    ) == (count,) * 3
    assert "paddle_ops::norm_backward" in kernel_calls.names
    if "Leaky" in name or "SiLU" in name:
        assert fused.fusion_report.counts["activations"].on_kernels == 1


@pytest.mark.usefixtures("_mock_gpu_heuristics")
@pytest.mark.parametrize("frozen_name", ["weight", "bias"])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Identity()], ids=str)
def test_bias_fusion_with_frozen_parameters_and_special_values_matches_eager(
    activation, frozen_name, device
):
    model = nn.Sequential(nn.Conv1d(1, 3, 1), activation).to(device)
    getattr(model[0], frozen_name).requires_grad_(False)
    x = torch.tensor([[[1, -2, torch.inf, -torch.inf, torch.nan]]], device=device)
    results = []
    for variant in make_fused_and_eager_models(model):
        out = variant(x)
        results.append(
            [
                out,
                torch.autograd.grad(
                    out.sum(), [p for p in variant.parameters() if p.requires_grad]
                ),
            ]
        )
        with torch.no_grad():
            results[-1].append(variant(x))
    assert_close(*results, equal_nan=True)
    assert "PaddleNorm" in results[0][0].grad_fn.name()


@pytest.mark.usefixtures("_mock_gpu_heuristics")
@pytest.mark.parametrize("name", ["sum", "in place"])
def test_bias_fusion_under_autocast_saves_no_extra_memory(name, device):
    results, saved = [], []
    for model in make_fused_and_eager_models(CustomForwardModel(CASES[name][0]).float().to(device)):
        torch.manual_seed(0)
        x, sizes = make_images(device).float().requires_grad_(), []
        saved_tensor_hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t, log=sizes: log.append(t.nbytes) or t, lambda t: t
        )
        with torch.autocast(device, torch.bfloat16), saved_tensor_hooks:
            out = model(x)
        results.append(
            (out, torch.autograd.grad(out.square().mean(), [x, *model.conv.parameters()]))
        )
        saved.append(sum(sizes))
    assert_close(*results, rtol=0.03, atol=0.03)
    assert "PaddleNorm" in results[0][0].grad_fn.name() and saved[0] <= saved[1]


def test_bias_in_cpu_convolution_is_not_fused():
    fused, _ = make_fused_and_eager_models(CustomForwardModel(lambda m, x: m.conv(x)))
    with mock.patch.object(bias_pattern, "MIN_ELEMENT_COUNT", 0), profile_kernels() as kernel_calls:
        fused(make_images())
    assert kernel_calls.bias_count == 0
