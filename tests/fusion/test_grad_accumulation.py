"""The backward kernel of a residual block sums the gradients from its output's two users."""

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
    randomize_state,
)
from tests.support.norm_reference import compute_reference_norm
from tests.support.tensors import make_channels_last_view
from torch_paddle_ops.ops.fast_path import can_use_kernel
from torch_paddle_ops.ops.norm.activations import ActivationKind
from torch_paddle_ops.ops.norm.autograd import apply_with_grad
from torch_paddle_ops.ops.norm.config import NormConfig, NormInputs, RunningStats, make_launch_plan

ACTIVATIONS = {
    "none": lambda m, z: z,
    "ReLU": lambda m, z: m.relu(z),
    "LeakyReLU": lambda m, z: F.leaky_relu(z, 0.2),
    "PReLU": lambda m, z: m.act(z),
}
NORMS = {"batch": lambda: nn.BatchNorm2d(3), "group": lambda: nn.GroupNorm(1, 3), "no": nn.Identity}


def make_residual_block(consumer, activation="ReLU", kind="batch"):
    def forward_function(m, x):
        return consumer(m, ACTIVATIONS[activation](m, m.norm(m.conv(x)) + x))

    return CustomForwardModel(forward_function, norm=randomize_state(NORMS[kind]()))


def run_next_block(m, h):
    return m.other(h).tanh() + h


@pytest.mark.parametrize(
    "activation, kind",
    [
        *((activation, kind) for activation in ACTIVATIONS for kind in ("batch", "group")),
        ("PReLU", "no"),
    ],
)
def test_block_with_two_users_sums_gradients_in_kernel(activation, kind, device):
    fused, eager = make_fused_and_eager_models(
        make_residual_block(run_next_block, activation, kind).to(device)
    )
    for training in True, False:
        kernel_calls = assert_same_step(
            fused.train(training), eager.train(training), make_images(device)
        )
        assert kernel_calls.grad_sum_count


def test_block_with_two_users_calls_no_aten_add(device):
    fused, _ = make_fused_and_eager_models(make_residual_block(run_next_block).to(device))
    out = fused(make_images(device).requires_grad_() * 2)
    with profile_kernels() as kernel_calls:
        torch.autograd.grad(out, fused.conv.weight, torch.ones_like(out))
    assert kernel_calls.grad_sum_count == 1
    assert not {"aten::add", "aten::add_"} & set(kernel_calls.names)


# The consumer of the block's output, and whether the kernel may sum the gradients.
CONSUMERS = {
    "three users": (lambda m, h: run_next_block(m, h) * h.sigmoid(), True),
    "concatenation": (lambda m, h: torch.cat([F.avg_pool2d(h, 1), h], 1), True),
    "both users in one match": (lambda m, h: (m.norm(h) + h).tanh(), False),
    "detached user": (lambda m, h: m.other(h) * h.sin().detach(), False),
    "one user": (lambda m, h: m.other(h), False),
    "view": (lambda m, h: m.other(h) + h.mT, False),
    "later mutation": (lambda m, h: h.sigmoid() + h.mul_(2), False),
}


@pytest.mark.parametrize("name", CONSUMERS)
@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_kernel_sums_gradients_only_for_supported_consumers(name, layout, device):
    consumer, sums_in_kernel = CONSUMERS[name]
    fused, eager = make_fused_and_eager_models(make_residual_block(consumer, "PReLU").to(device))
    with force_memory_format(layout):
        kernel_calls = assert_same_step(fused, eager, make_images(device))
    assert kernel_calls.norm_count >= 1
    assert bool(kernel_calls.grad_sum_count) == sums_in_kernel


def test_returned_block_output_gets_full_gradient():
    def compute_gradient(model):
        out, h = model(x)
        return torch.autograd.grad(out.sin().sum(), h)

    x = make_images().requires_grad_()
    assert_close(
        *map(
            compute_gradient,
            make_fused_and_eager_models(
                make_residual_block(lambda m, h: (run_next_block(m, h), h))
            ),
        )
    )


@pytest.mark.parametrize("output_index", [0, 1])
def test_backward_through_one_user_matches_eager(output_index):
    def compute_gradient(model):
        return torch.autograd.grad(model(x)[output_index].sin().sum(), x)

    x = make_images().requires_grad_()
    assert_close(
        *map(
            compute_gradient,
            make_fused_and_eager_models(make_residual_block(lambda m, h: (m.other(h), h.cos()))),
        )
    )


def broadcast_spatially(grad_output):
    return grad_output[:, :, :1, :1].expand_as(grad_output)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(70, 45, 7, 7), (6, 64, 32, 32), (2, 3, 211, 223)], ids=str)
@pytest.mark.parametrize("is_relu", [False, True])
@pytest.mark.parametrize(
    "layouts",
    [
        [torch.clone] * 3,
        [make_channels_last_view] * 3,
        [torch.clone, make_channels_last_view, make_channels_last_view],
        [make_channels_last_view, broadcast_spatially, torch.clone],
    ],
    ids=["contiguous", "channels last", "gradients in another format", "mixed"],
)
def test_kernel_with_two_grad_outputs_matches_float64(layouts, is_relu, shape, dtype, device):
    x, grad_output, second_grad_output = (
        apply_layout(torch.randn(shape, device=device).to(dtype)) for apply_layout in layouts
    )
    weight, bias = (torch.rand(shape[1], device=device).requires_grad_() for _ in range(2))
    operands = x.requires_grad_(), torch.randn_like(x).requires_grad_(), None, weight, bias, None
    assert can_use_kernel(*operands)  # which loads the CUDA library
    activation = ActivationKind.RELU if is_relu else ActivationKind.PRELU
    config = NormConfig(
        "batch", activation=activation, saves_output=True, returns_output_alias=True
    )
    plan = make_launch_plan(NormInputs(*operands), RunningStats(), config)
    results = apply_with_grad(plan, RunningStats(), *NormInputs(*operands))
    trainable = [operand for operand in operands if operand is not None]
    with profile_kernels() as kernel_calls:
        actual = torch.autograd.grad(results, trainable, (grad_output, second_grad_output))
    assert kernel_calls.grad_sum_count == 1

    exact = [t if t is None else t.detach().double().requires_grad_() for t in operands]
    activation_mask = results[0] > 0 if is_relu else 1
    total_grad_output = (grad_output.double() + second_grad_output.double()) * activation_mask
    expected = torch.autograd.grad(
        compute_reference_norm(*exact), [t for t in exact if t is not None], total_grad_output
    )
    for grad, reference_value in zip(actual, expected, strict=True):
        tolerance = max(torch.finfo(grad.dtype).eps, 1e-5) * reference_value.abs().max().item()
        assert_close(grad.double(), reference_value, rtol=0, atol=tolerance)
