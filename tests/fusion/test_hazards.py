"""Mutations and strides that the fake tensors of a trace do not reflect."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tests.support.fused import (
    CustomForwardModel,
    assert_same_step,
    make_fused_and_eager_models,
    make_images,
    make_prelu,
    profile_kernels,
)
from tests.support.tensors import to_channels_last
from torch_paddle_ops.graph.layout.memory_formats import AMBIGUOUS_FORMAT


def run_straight_through(m, x):
    y = m.conv(x)
    with torch.no_grad():
        y += x
        y.relu_()
    return y * x


def activate_in_no_grad(m, x):
    y = m.conv(x) * 2
    with torch.no_grad():
        z = m.act(y)
    return z * x


def test_no_grad_does_not_drop_history():
    """The sum and the ReLU must mutate y, so only the PReLU after them uses a kernel."""
    fused, eager = make_fused_and_eager_models(
        CustomForwardModel(lambda m, x: m.act(run_straight_through(m, x) - 0.1)), inplace=True
    )
    kernel_calls = assert_same_step(fused, eager, make_images())
    assert (kernel_calls.norm_count, kernel_calls.prelu_count, fused.fusion_report.captures) == (
        0,
        1,
        1,
    )


def test_no_grad_does_not_leak_history():
    """An in-place PReLU would give its output the autograd history of y."""
    fused, eager = make_fused_and_eager_models(
        CustomForwardModel(activate_in_no_grad), inplace=True
    )
    kernel_calls = assert_same_step(fused, eager, make_images())
    assert (kernel_calls.prelu_count, kernel_calls.inplace_count) == (1, 0)
    assert "its input may be needed again" in fused.fusion_report[0].reason


@torch.compiler.allow_in_graph
def double_in_opaque_call(r):
    torch._foreach_mul_([r], 2.0)
    return r.sum()


@pytest.mark.parametrize("mutate", [lambda r: torch._foreach_mul_([r], 2.0), double_in_opaque_call])
@pytest.mark.parametrize("mutates_before_activation", [True, False])
def test_mutation_without_version_increment_matches_eager(mutate, mutates_before_activation):
    def forward_function(m, x):
        r = x * 2
        y = m.norm(m.conv(x)) + r
        y = y if mutates_before_activation else m.act(y)
        mutate(r)
        return (m.act(y) if mutates_before_activation else y) + r

    assert (
        assert_same_step(
            *make_fused_and_eager_models(
                CustomForwardModel(forward_function, norm=nn.BatchNorm2d(3))
            ),
            make_images(),
        ).norm_count
        == 1
    )


def make_residual_block(layer):
    return CustomForwardModel(
        lambda m, x: m.act(m.norm(m.layer(x)) + x), layer=layer, norm=nn.BatchNorm2d(3)
    )


def freeze_layer(layer):
    return layer.requires_grad_(False)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make_block", "prepare"),
    [
        (lambda: nn.InstanceNorm2d(3), to_channels_last),
        (lambda: nn.GroupNorm(1, 3), to_channels_last),
        (lambda: nn.GroupNorm(1, 3), lambda x: x.mT),
        (lambda: nn.Sequential(freeze_layer(nn.BatchNorm2d(3)), make_prelu()), torch.detach),
        (lambda: nn.Sequential(freeze_layer(make_prelu()), nn.GroupNorm(1, 3)), torch.detach),
        (lambda: make_residual_block(freeze_layer(nn.Linear(6, 6))), torch.clone),
        (lambda: make_residual_block(nn.Conv2d(3, 3, 2, padding="same")), torch.clone),
    ],
)
def test_block_input_mutated_by_caller_matches_eager(make_block, prepare, device):
    def compute_gradients(model, in_place=True):
        h = prepare(x * 2)
        h = h.add_(model(h)) if in_place else h + model(h)
        grad_inputs = [x, *(p for p in model.parameters() if p.requires_grad)]
        return torch.autograd.grad(h.sin().sum(), grad_inputs, allow_unused=True)

    fused, eager = make_fused_and_eager_models(make_block().double().to(device))
    x = make_images(device).requires_grad_()
    with profile_kernels() as kernel_calls:
        fused(prepare(x * 2))
    assert (kernel_calls.norm_count, kernel_calls.prelu_count) == (1, 0)
    try:
        actual = compute_gradients(fused)
    except RuntimeError:  # allowed only where this PyTorch saves that input too
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            compute_gradients(eager)
    else:
        assert_close(actual, compute_gradients(eager, in_place=False))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(3), nn.InstanceNorm2d(3), nn.GroupNorm(1, 3)])
def test_leaf_input_is_not_cloned(norm, device):
    fused, _ = make_fused_and_eager_models(nn.Sequential(norm, make_prelu()).double().to(device))
    x = to_channels_last(make_images(device)).requires_grad_()
    fused(x)
    with profile_kernels() as kernel_calls:
        fused(x)
    assert (kernel_calls.norm_count, kernel_calls.names.count("aten::clone")) == (1, 0)


@pytest.mark.parametrize("norm", [nn.InstanceNorm3d, nn.BatchNorm3d])
def test_input_with_incorrect_fake_strides_matches_eager(norm, device):
    def forward_function(m, x):
        h = F.pad(x, (1,) * 6, mode="reflect")
        h = m.norm(h) if norm is nn.InstanceNorm3d else h.new_ones(h.shape) + m.norm(h)
        return h.relu().view(2, -1)

    x = torch.randn(2, 4, 4, 4, 4, device=device).double()
    fused, eager = make_fused_and_eager_models(
        CustomForwardModel(forward_function, norm=norm(4)).to(device)
    )
    kernel_calls = assert_same_step(
        fused, eager, x.contiguous(memory_format=torch.channels_last_3d)
    )
    assert kernel_calls.norm_count == 1


@pytest.mark.parametrize(
    ("forward_function", "shape", "order"),
    [
        (lambda m, x: m.conv(m.group(m.conv(x)).relu()), (2, 4, 5, 1), (0, 3, 1, 2)),
        (lambda m, x: m.group(m.act(x)), (2, 17, 1, 2), (0, 3, 2, 1)),
        (lambda m, x: m.conv(m.act(m.batch(x) + x.contiguous())), (2, 17, 1, 2), (0, 3, 2, 1)),
    ],
)
def test_input_with_ambiguous_memory_format_is_not_fused(forward_function, shape, order, device):
    x = torch.randn(shape, device=device).double().permute(order)
    c = x.shape[1]
    layers = {"conv": nn.Conv2d(c, c, 1), "group": nn.GroupNorm(1, c), "batch": nn.BatchNorm2d(c)}
    fused, eager = make_fused_and_eager_models(
        CustomForwardModel(forward_function, act=make_prelu(c), **layers).to(device)
    )
    with profile_kernels() as kernel_calls:
        actual = fused(x)
    assert_close(actual, eager(x), check_stride=True)
    assert (kernel_calls.norm_count, kernel_calls.prelu_count) == (0, 0)
    reasons = {entry.reason for entry in fused.fusion_report if "called" not in entry.reason}
    assert {reason.partition(", at ")[0] for reason in reasons} == {AMBIGUOUS_FORMAT}
