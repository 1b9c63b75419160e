"""Fusion patterns that contain a norm or a residual sum."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import torch_paddle_ops
from tests.support.fused import (
    NORMS,
    CustomForwardModel,
    assert_one_kernel,
    assert_same_step,
    make_fused_and_eager_models,
    make_images,
    make_norm_model,
    make_prelu,
    profile_kernels,
    randomize_state,
)
from torch_paddle_ops.fusion import FusionStatus

LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_full_pattern_uses_one_kernel(norm, layout, device):
    model = make_norm_model(lambda m, x: m.act(m.drop(m.norm(m.conv(x)) + x)), norm).to(
        memory_format=layout
    )
    fused = assert_one_kernel(model, make_images(device).contiguous(memory_format=layout), 4)
    assert fused.fusion_report == [("act", ("conv", "norm", ":add"), False, "", FusionStatus.FUSED)]


def add_in_place(m, x):
    out = m.norm(m.conv(x))
    out += x
    return m.relu(out)


def mutate_in_statements(m, x):
    out = m.norm(x)
    out.add_(x)
    out.relu_()
    return out


def run_functional_norm(m, x):
    n = m.norm
    return F.batch_norm(x, n.running_mean, n.running_var, n.weight, training=n.training).relu()


FORWARDS = {
    "norm alone": (lambda m, x: m.norm(x), 1),
    "bias and norm": (lambda m, x: m.norm(m.conv(x)), 2),
    "no activation": (lambda m, x: x + m.norm(x), 2),
    "torch.add": (lambda m, x: F.relu(torch.add(x, m.norm(x))), 3),
    "+= and ReLU in place": (add_in_place, 4),
    "statements": (mutate_in_statements, 3),
    "functions": (run_functional_norm, 2),
    "LeakyReLU": (lambda m, x: F.leaky_relu(m.norm(x), -0.3), 2),
    "LeakyReLU in place": (lambda m, x: F.leaky_relu(m.norm(x), inplace=True), 2),
    "MONAI's order": (lambda m, x: m.act(F.dropout2d(m.norm(m.conv(x)), 0.0)), 3),
    "second user": (lambda m, x: (h := m.norm(x)).relu() * h, 1),
    "scaled sum": (lambda m, x: m.norm(x).add(x, alpha=2), 1),
    "broadcast sum": (lambda m, x: m.norm(x) + x[:1], 1),
    "doubled value": (lambda m, x: (h := m.norm(x)) + h, 1),
    "sum into the residual": (lambda m, x: (r := x * 2).add_(m.norm(x)).relu() + r, 1),
    "residual in another order": (lambda m, x: x.mT.contiguous().mT + m.norm(x), 1),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_pattern_variant_uses_one_kernel(name, device):
    forward_function, layer_count = FORWARDS[name]
    assert_one_kernel(
        make_norm_model(forward_function), make_images(device), layer_count, inplace=True
    )


@pytest.mark.parametrize("norm", ["one group", "three groups"])
def test_prelu_before_group_norm_uses_one_kernel(norm, device):
    model = make_norm_model(lambda m, x: m.norm(m.act(m.conv(x))), norm)
    assert_one_kernel(model, make_images(device), 3, inplace=True)


def add_in_place_before_prelu(m, x):
    out = m.conv(x)
    out += x
    return m.act(out)


@pytest.mark.parametrize(
    ("forward_function", "layer_count"),
    [
        (lambda m, x: m.act(x + m.conv(x)), 3),
        (lambda m, x: m.act(x.sin() + x.cos()), 2),
        (add_in_place_before_prelu, 3),
    ],
)
def test_sum_before_prelu_uses_one_kernel(forward_function, layer_count, device):
    assert_one_kernel(CustomForwardModel(forward_function), make_images(device), layer_count)


def test_sum_before_relu_is_fused_only_in_no_grad():
    fused, eager = make_fused_and_eager_models(
        CustomForwardModel(lambda m, x: m.relu(m.conv(x) + x))
    )
    x = make_images()
    assert assert_same_step(fused, eager, x).norm_count == 0
    with torch.no_grad(), profile_kernels() as kernel_calls:
        assert_close(fused(x), eager(x))
    assert (kernel_calls.norm_count, kernel_calls.bias_count) == (1, 1)


def mutate_residual(m, x):
    r = x * 2
    out = m.act(m.norm(x) + r)
    r.mul_(3)
    return out + r


def mutate_addends(m, x):
    a, b = x * 2, x * 3
    out = m.act(a + b)
    a.data.zero_(), b.add_(1)
    return out + a + b


def mutate_inside_match(m, x):
    h = x * 2
    out = m.norm(h.clone()) + h
    h.neg_()
    return m.act(out) + h


def add_into_aliased_tensor(m, x):
    h = x * 2
    view = h[0]
    h += x
    return m.act(h) + view


def read_running_stats(m, x):
    h = m.norm(x)
    return m.act(h + x * m.norm.running_mean[0] * m.norm.num_batches_tracked)


def mutate_parameters(m, x):
    h = m.norm(m.conv(x))
    m.norm.bias.data.add_(1)
    out = m.act(h)
    m.conv.bias.data.add_(1)
    return out


@pytest.mark.parametrize(
    "forward_function",
    [
        *(mutate_residual, mutate_addends, mutate_inside_match),
        *(add_into_aliased_tensor, read_running_stats, mutate_parameters),
        # The running statistics are updated in this order.
        lambda m, x: m.act(m.norm(m.conv(x)) + m.norm(x)),
        lambda m, x: m.act(F.dropout(m.norm(x))),
        lambda m, x: m.act(m.norm(x).relu()).relu(),
        lambda m, x: m.norm(m.act(x)),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_pattern_with_side_effects_matches_eager(forward_function, training):
    fused, eager = make_fused_and_eager_models(make_norm_model(forward_function).train(training))
    for size in 6, 7:
        kernel_calls = assert_same_step(fused, eager, make_images(size=size))
        assert kernel_calls.norm_count + kernel_calls.prelu_count >= 1
    assert fused.fusion_report.captures == 2


def test_residual_mutated_before_backward_matches_eager():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.act = nn.BatchNorm2d(3), make_prelu()

        def forward(self, x, residual):
            return self.act(self.norm(x) + residual)

    results = []
    for model in make_fused_and_eager_models(Block().double()):
        torch.manual_seed(1)
        out = model(make_images(), residual := make_images())
        residual.zero_()
        results.append(torch.autograd.grad(out.sum(), list(model.parameters())))
    assert_close(*results)


def test_fused_call_between_unfused_forward_and_backward_matches_eager():
    fused, eager = make_fused_and_eager_models(
        nn.Sequential(nn.BatchNorm2d(3), make_prelu()).double()
    )
    x = make_images().requires_grad_()
    results = []
    for model in fused, eager:
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            first = model(x)
        results.append(torch.autograd.grad((first + model(x * 2)).sin().sum(), x))
    assert_close(*results)


@pytest.mark.parametrize(
    ("layer", "shape", "reason"),
    [
        (nn.GroupNorm(2, 4), (8, 4), "spatial size below 4"),
        (nn.InstanceNorm2d(4), (2, 4, 1, 3), "spatial size below 4"),
        (nn.BatchNorm1d(4), (0, 4), "empty"),
        (nn.BatchNorm1d(4), (8, 4), "standalone kernel"),
        (nn.BatchNorm3d(4), (2, 4, 1, 2, 3), "standalone kernel"),
        (nn.InstanceNorm1d(4), (4, 20), "standalone kernel"),  # unbatched
    ],
)
def test_norm_is_fused_only_for_supported_shapes(layer, shape, reason, device):
    fused, eager = make_fused_and_eager_models(
        randomize_state(copy.deepcopy(layer)).double().to(device)
    )
    kernel_calls = assert_same_step(
        fused, eager, torch.randn(shape, device=device).double(), bool(shape[0])
    )
    assert reason in str(fused.fusion_report[0])
    assert kernel_calls.norm_count == (reason == "standalone kernel")


@pytest.mark.parametrize("norm", ["batch", "instance", "one group"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(2, 3),
        lambda x: x.transpose(0, 3),
        lambda x: x[..., ::2],
        lambda x: x[:1].expand(4, 3, 6, 6),
        lambda x: x[:1].contiguous(memory_format=torch.channels_last),
        lambda x: x.contiguous(memory_format=torch.channels_last)[:, :, 1:],
    ],
)
def test_norm_with_any_input_strides_returns_eager_strides(view, norm, device):
    fused, eager = make_fused_and_eager_models(
        make_norm_model(lambda m, x: m.act(m.norm(view(x))), norm).to(device)
    )
    x = make_images(device)
    assert_close(fused(x), eager(x), check_stride=True)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d, partial(nn.GroupNorm, 1)])
@pytest.mark.parametrize("shape", [(4, 3, 1, 1), (2, 1, 5, 5), (1, 3, 5, 5), (2, 3, 1, 20)])
def test_norm_with_size_1_dimensions_returns_eager_strides(shape, norm, device):
    """The strides of size-1 dimensions determine the memory format of a later convolution."""
    fused, eager = make_fused_and_eager_models(
        nn.Sequential(norm(shape[1]), nn.PReLU()).to(device).eval()
    )
    x = torch.empty(shape, device=device, memory_format=torch.channels_last).normal_()
    if shape[2:] != (1, 1) or norm is not nn.InstanceNorm2d:
        assert_close(fused(x), eager(x), check_stride=True)


def test_norm_with_inference_input_matches_eager():
    fused, eager = make_fused_and_eager_models(nn.InstanceNorm2d(3, affine=True).double())
    with torch.inference_mode():
        x = make_images().contiguous(memory_format=torch.channels_last)
    assert_close(fused(x), eager(x))


def test_norm_before_convolution_needs_no_copy(device):
    model = make_norm_model(
        lambda m, x: m.last(m.act(m.norm(x))), "instance", last=nn.Conv2d(3, 3, 3)
    )
    fused, eager = make_fused_and_eager_models(model.to(device, memory_format=torch.channels_last))
    x = make_images(device).float().contiguous(memory_format=torch.channels_last)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), torch.no_grad():
        assert_close(fused.float()(x), eager.float()(x), check_stride=True, atol=1e-4, rtol=1e-4)
        with profile_kernels() as kernel_calls:
            fused(x)
    assert kernel_calls.names[0] == "paddle_ops::norm_forward"
    assert "aten::contiguous" not in kernel_calls.names[: kernel_calls.names.index("aten::conv2d")]


def test_norm_errors_and_special_values_match_eager():
    fused, eager = make_fused_and_eager_models(make_norm_model(lambda m, x: m.relu(m.norm(x))))
    for model in fused, eager:
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            model(make_images()[:1, :, :1, :1])
    x = make_images()
    x[0, :, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_close(fused.eval()(x), eager.eval()(x), equal_nan=True)
    assert_close(fused.state_dict(), eager.state_dict())


def test_residual_block_calls_no_extra_ops(device):
    def run_block(m, x):
        out = m.norm(m.conv(m.relu(m.first(x))))
        out += x
        return m.act(out)

    fused, x = (
        make_fused_and_eager_models(make_norm_model(run_block, first=nn.BatchNorm2d(3)).to(device))[
            0
        ],
        make_images(device),
    )
    fused(x)
    with profile_kernels() as kernel_calls:
        fused(x)
    assert (kernel_calls.norm_count, kernel_calls.aten_ops) == (2, set())
    assert {"aten::clone", "aten::add_", "aten::add"}.isdisjoint(kernel_calls.names)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_sync_batch_norm_without_process_group_is_fused_as_batch_norm(momentum):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.SyncBatchNorm(3, momentum=momentum), make_prelu())
    fused, eager = make_fused_and_eager_models(model.double())
    for training in True, True, False:
        kernel_calls = assert_same_step(fused.train(training), eager.train(training), make_images())
        assert (kernel_calls.norm_count, kernel_calls.bias_count) == (1, 1)
        assert fused.fusion_report[0].layers == ("0", "1")


def test_sync_batch_norm_guard_detects_new_process_group(monkeypatch):
    model, x = torch_paddle_ops.fuse(nn.SyncBatchNorm(3).double()), make_images()
    model(x)
    assert model.fusion_report.counts["norms"] == (1, 0)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match="expected input tensor to be on GPU"):
            model(x)
    finally:
        torch.distributed.destroy_process_group()


def test_norm_prelu_layer_in_fused_model_is_captured():
    layer = torch_paddle_ops.nn.NormPReLU(nn.BatchNorm2d(3), make_prelu())
    fused, eager = make_fused_and_eager_models(
        nn.Sequential(nn.Conv2d(3, 3, 1), make_prelu(), layer).double()
    )
    kernel_calls = assert_same_step(fused, eager, make_images())
    assert (kernel_calls.norm_count, kernel_calls.bias_count, fused.fusion_report.captures) == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("norm", ["batch", "instance", "one group"])
@pytest.mark.parametrize(
    "forward_function",
    [
        lambda m, x: m.act(m.norm(m.conv(x)) + x),
        lambda m, x: F.leaky_relu(m.norm(m.conv(x)), 0.7),
        lambda m, x: m.other(m.norm(m.act(m.conv(x)))),
    ],
)
def test_norm_pattern_under_autocast_is_as_accurate_as_eager(
    forward_function, norm, half_dtype, device
):
    """The dtypes match eager, and so does the error against float64, within a few roundings."""
    exact = make_norm_model(forward_function, norm).to(device)
    nn.init.uniform_(exact.act.weight, 0.6, 0.9)  # limits the error from a different branch
    fused, eager = make_fused_and_eager_models(copy.deepcopy(exact).float())
    x = make_images(device, 16)
    grad_output = torch.randn_like(x)

    def run_step(model, x):
        x = x.detach().requires_grad_()
        with torch.autocast(device, half_dtype):
            out = model(x)
        grad_inputs = [x, *model.parameters()]
        gradients = torch.autograd.grad(
            (out * grad_output).sum(), grad_inputs, materialize_grads=True
        )
        return out, gradients[0], torch.cat([grad.flatten() for grad in gradients[1:]])

    with profile_kernels() as kernel_calls:
        actual = run_step(fused, x.float())
    assert kernel_calls.norm_count == 1
    for fused_value, eager_value, reference_value in zip(
        actual, run_step(eager, x.float()), run_step(exact, x), strict=True
    ):
        assert fused_value.dtype == eager_value.dtype
        tolerance = 4 * torch.finfo(half_dtype).eps * reference_value.norm()
        assert (fused_value - reference_value).norm() <= 2 * (
            eager_value - reference_value
        ).norm() + tolerance
    assert_close(fused.state_dict(), eager.state_dict(), atol=0.01, rtol=0.01)


def test_float32_norm_before_autocast_convolutions_returns_half():
    """On the CPU, a float32 input simulates CUDA's autocast, which runs group norms in float32."""
    for forward_function, dtype in [
        (lambda m, x: m.conv(h := m.norm(x)) + m.other(h), torch.bfloat16),
        (lambda m, x: m.conv(h := m.norm(x)) + h, torch.float32),
    ]:
        fused, eager = make_fused_and_eager_models(
            make_norm_model(forward_function, "one group").float()
        )
        x = make_images().float()
        with torch.autocast("cpu"), torch.no_grad():
            assert_close(fused(x), eager(x), atol=0.05, rtol=0.02)
            with torch.autograd.profiler.profile(record_shapes=True) as profile:
                fused(x)
        first = next(e for e in profile.kineto_results.events() if e.name() == "aten::conv2d")
        assert ("BFloat16" in first.dtypes()[0]) == (dtype == torch.bfloat16)


def test_channels_last_batch_norm_with_dynamic_sizes_is_fused(device):
    model = make_norm_model(lambda m, x: m.norm(m.conv(x))).to(device)
    fused, eager = make_fused_and_eager_models(model)
    for size in 5, 6, 7:
        x = make_images(device, size).to(memory_format=torch.channels_last)
        assert assert_same_step(fused, eager, x, second_order=False).norm_count == 1
