"""Norms that a model computes by tensor arithmetic run on the norm kernels, or else unchanged."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.fused import (
    CustomForwardModel,
    assert_same_step,
    compile_without_inductor,
    force_memory_format,
    make_fused_and_eager_models,
    make_images,
    profile_kernels,
    randomize_state,
    run_training_step,
)
from torch_paddle_ops.fusion import FusionStatus
from torch_paddle_ops.graph import heuristics
from torch_paddle_ops.graph.patterns import norm as norm_pattern

AXES = 1, 2, 3


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.weight, self.bias = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))
        self.column, self.offset = (nn.Parameter(torch.ones(3, 1, 1)) for _ in range(2))
        for name in "running_mean", "running_var":
            self.register_buffer(name, torch.ones(3))
        randomize_state(self)

    def forward(self, x):
        return self.formula(self, x)


def get_frozen_terms(m, shape=(1, -1, 1, 1)):
    vectors = m.weight, m.bias, m.running_mean, m.running_var
    weight, bias, mean, variance = (vector.reshape(shape) for vector in vectors)
    scale = weight * (variance + 0.25).rsqrt()
    return scale, bias - mean * scale


def apply_frozen(m, x):
    scale, shift = get_frozen_terms(m)
    return x * scale + shift


def apply_frozen_reshaped_last(m, x):
    scale = m.weight / torch.sqrt(0.25 + m.running_var)
    shift = m.bias - scale * m.running_mean
    return shift.view(-1, 1, 1) + torch.mul(scale.view(1, 3, 1, 1), x)


def apply_global(m, x, axes=AXES):
    mean = torch.mean(x, axes, keepdim=True)
    variance = torch.mean((x - mean) ** 2, axes, keepdim=True)
    return m.column * (x - mean) / torch.sqrt(variance + 0.25) + m.offset


def apply_global_transposed(m, x, unbiased=False):
    variance = torch.var(x, dim=[1, 2, 3], keepdim=True, unbiased=unbiased)
    normalized = (x - x.mean(dim=AXES, keepdim=True)) / (variance + 0.25).sqrt()
    return (m.weight * normalized.transpose(1, -1) + m.bias).transpose(1, -1)


def compute_stepwise_mean(x):
    return x.mean(dim=1, keepdim=True).mean(dim=(2, -1), keepdim=True)


def apply_global_last_axis(m, x):
    centered = x - compute_stepwise_mean(x)
    deviation = torch.pow(compute_stepwise_mean(torch.pow(centered, 2)) + 0.25, 0.5)
    return m.weight * centered / deviation + m.bias


def run_residual_block(m, x):
    return m.relu(m.norm(m.conv(x)) + m.other(x))


def make_models(formula, forward=run_residual_block, device="cpu", dtype=torch.float64):
    model = CustomForwardModel(forward, norm=Norm(formula))
    return make_fused_and_eager_models(model.to(device, dtype))


@pytest.mark.parametrize(
    "formula", [apply_frozen, apply_frozen_reshaped_last, apply_global, apply_global_transposed]
)
def test_formula_is_fused_with_bias_sum_and_activation(formula, device):
    fused, eager = make_models(formula, device=device)
    for x in make_images(device).to(memory_format=torch.channels_last), make_images(device, 7):
        kernel_calls = assert_same_step(fused, eager, x)
        assert (kernel_calls.norm_count, kernel_calls.bias_count) == (1, 1)
        assert fused.fusion_report[1].layers == ("conv", ":add", "relu")
        assert fused.fusion_report.counts["norms"] == (1, 0)


def test_torchvision_frozen_batch_norm_in_channels_last_region_is_fused(device):
    ops = pytest.importorskip("torchvision.ops")
    norm = randomize_state(ops.FrozenBatchNorm2d(3))
    model = nn.Sequential(nn.Conv2d(3, 3, 1), norm, nn.ReLU(True), nn.Conv2d(3, 3, 1))
    fused, eager = make_fused_and_eager_models(model.to(device, torch.float64))
    with force_memory_format("channels_last"):
        assert assert_same_step(fused, eager, make_images(device)).norm_count == 1
    assert str(fused.fusion_report[0]) == "1:batch_norm: fused with 0, 2"


@pytest.mark.parametrize(("slope_count", "prelu_count"), [(1, 0), (6, 1)])
def test_last_axis_global_norm_takes_prelu_with_one_slope(slope_count, prelu_count, device):
    def forward(m, x):
        return m.other(m.norm(m.act(m.conv(x).transpose(1, 3))).transpose(1, 3))

    model = CustomForwardModel(
        forward, norm=Norm(apply_global_last_axis), act=randomize_state(nn.PReLU(slope_count))
    )
    models = make_fused_and_eager_models(model.to(device))
    kernel_calls = assert_same_step(*models, make_images(device))
    assert (kernel_calls.norm_count, kernel_calls.prelu_count) == (1, prelu_count)


@pytest.mark.parametrize("formula", [apply_frozen, apply_global_transposed])
def test_half_input_with_float32_vectors_gives_accurate_float32(formula, device):
    fused, eager = make_models(formula, lambda m, x: m.relu(m.norm(x)), device, torch.float32)
    x = make_images(device).bfloat16()
    expected = run_training_step(copy.deepcopy(eager).double(), x.double(), second_order=False)
    with torch.autocast(device, torch.bfloat16), profile_kernels() as kernel_calls:
        actual = run_training_step(fused, x, second_order=False)
        assert actual["out"].dtype == eager(x).dtype == torch.float32
    assert kernel_calls.norm_count == 1
    assert_close(actual["out"], expected["out"].float())
    assert_close(actual["first"][0], expected["first"][0].bfloat16())


def reuse_scale(m, x):
    scale, shift = get_frozen_terms(m)
    return (x * scale + shift) * scale


def mutate_input(m, x):
    scale, shift = get_frozen_terms(m)
    product = x * scale
    x.data.mul_(2)
    return product + shift


def disable_scale_gradient(m, x):
    with torch.no_grad():
        scale, shift = get_frozen_terms(m)
    return x * scale + shift


def scale_last_axis(m, x):
    scale, shift = get_frozen_terms(m, (-1,))
    return x * scale + shift


def mutate_result_of_no_grad(m, x):
    with torch.no_grad():
        out = apply_global_last_axis(m, x)
    return out.add_(x) * 2


OTHER_FORMULAS = {
    **{f.__name__: f for f in (reuse_scale, mutate_input, disable_scale_gradient, scale_last_axis)},
    "mutate_result_of_no_grad": mutate_result_of_no_grad,
    "unbiased_variance": lambda m, x: apply_global_transposed(m, x, unbiased=True),
    "spatial_statistics": lambda m, x: apply_global(m, x, (2, 3)),
    "batch_statistics": lambda m, x: apply_global(m, x, (0, 1, 2, 3)),
    "one_input_channel": lambda m, x: apply_frozen(m, x[:, :1]),
}


@pytest.mark.parametrize("name", OTHER_FORMULAS)
def test_other_formula_is_no_norm(name):
    fused, eager = make_models(OTHER_FORMULAS[name], lambda m, x: m.norm(m.conv(x)))
    assert assert_same_step(fused, eager, make_images(size=3)).norm_count == 0
    assert fused.fusion_report.counts["norms"] == (0, 0)
    assert not fused.fusion_report.take_snapshot().fallback_reason


@pytest.mark.parametrize("formula", [apply_frozen, apply_global_transposed, apply_global_last_axis])
def test_rejected_formula_runs_unchanged(formula):
    """PyTorch's own norms would raise for a float32 input with float64 vectors."""
    fused, eager = make_models(formula, lambda m, x: m.norm(x).sin())
    kernel_calls = assert_same_step(fused, eager, make_images(size=3).float(), rtol=0, atol=0)
    assert (kernel_calls.norm_count, kernel_calls.aten_ops) == (0, set())
    assert fused.fusion_report[1].status is FusionStatus.NOT_FUSED
    assert fused.fusion_report.counts["norms"] == (0, 1)


@pytest.mark.parametrize(("formula", "norm_count"), [(apply_global, 1), (apply_frozen, 0)])
def test_backend_fuses_or_restores_formula(formula, norm_count, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(heuristics, "MIN_ELEMENT_COUNTS", {"cpu": 0})
    monkeypatch.setattr(norm_pattern, "MIN_COMPILED_SPATIAL_SIZE", 0)
    model, x = CustomForwardModel(run_residual_block, norm=Norm(formula)), make_images()
    expected = run_training_step(model, x, second_order=False)
    model.compile(backend=compile_without_inductor)
    assert_close(run_training_step(model, x, second_order=False), expected)
    with profile_kernels() as kernel_calls:
        model(x.requires_grad_())
    assert (kernel_calls.norm_count, kernel_calls.aten_ops) == (norm_count, set())


@pytest.mark.parametrize(
    "forward",
    [
        run_residual_block,
        lambda m, x: m.norm(m.conv(x)).sin(),
        lambda m, x: m.norm(m.conv(x)).relu(),
    ],
    ids=["sum", "alone", "ReLU"],
)
def test_frozen_batch_norm_saves_no_more_than_eager(forward, device):
    fused, eager = make_models(apply_frozen, forward, device)
    x, sizes = make_images(device, 32), []
    for model in fused, eager:
        model.norm.requires_grad_(False)
        storages = {}

        def record_storage(tensor, storages=storages):
            storages[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
            model(x)
        sizes.append(sum(each.numel() == x.numel() for each in storages.values()))
    assert sizes[0] <= sizes[1]
    assert assert_same_step(fused, eager, x).norm_count == 1


def test_frozen_batch_norm_below_uncaptured_forward_is_fused():
    ops = pytest.importorskip("torchvision.ops")
    block = nn.Sequential(randomize_state(ops.FrozenBatchNorm2d(3)), nn.ReLU())
    model = CustomForwardModel(lambda m, x: m.block(x) * x[0, 0, 0, 0].item(), block=block)
    assert assert_same_step(*make_fused_and_eager_models(model), make_images()).norm_count == 1
