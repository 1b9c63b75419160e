"""Strides that only PyTorch's real kernels determine, and max pools whose gradient follows them."""

import itertools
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
from tests.support.tensors import to_channels_last
from torch_paddle_ops.fusion import norm_probe

NORM_CALLS = {
    "batch": (F.batch_norm, lambda ones: (ones, ones, ones, ones, True)),
    "batch-eval": (F.batch_norm, lambda ones: (ones, ones, ones, ones, False)),
    "instance": (F.instance_norm, lambda ones: ()),
    "group": (F.group_norm, lambda ones: (1, ones, ones)),
}


def generate_inputs(device):
    for shape in (2, 6, 5, 7), (1, 6, 5, 7), (2, 1, 5, 7), (2, 6, 1, 7), (2, 6, 5):
        for order in itertools.permutations(range(len(shape))):
            yield torch.empty_permuted(shape, order, device=device).normal_()
    x = to_channels_last(torch.randn(2, 6, 5, 8, device=device))
    yield from (x[..., ::2], x[..., :5], x[:, :1], x[:, :, :1], x[:1].expand_as(x))


@pytest.mark.parametrize("name", NORM_CALLS)
def test_probe_predicts_full_size_call(name, device):
    function, get_arguments = NORM_CALLS[name]
    for x in generate_inputs(device):
        graph = torch.fx.Graph()

        def add_input(value, graph=graph):
            if not isinstance(value, torch.Tensor):
                return value
            node = graph.placeholder("value")
            node.meta["example_value"] = value
            return node

        arguments = x.detach().requires_grad_(), *get_arguments(x.new_ones(x.shape[1]))
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            out = function(*arguments)
        node = graph.call_function(function, tuple(map(add_input, arguments)))
        node.meta["example_value"] = out.clone(memory_format=torch.contiguous_format)
        probe = norm_probe.probe_norm(node, x)
        saves_input = any(t.data_ptr() == x.data_ptr() for t in saved)
        assert probe[:2] == (out.stride(), saves_input), (x.shape, x.stride())


def mutate_after_contiguous(m, x):
    h = m.norm(x).relu() * 2
    maybe_copy = h.contiguous()
    out = m.act(m.second(x) + h)
    maybe_copy.mul_(3)
    return out + h


USERS = {
    "contiguous": lambda m, x: m.act(m.second(m.norm(x).contiguous())),
    "reshape": lambda m, x: m.act(m.second(m.norm(x).reshape(2, 3, 4, 9))),
    "norm": lambda m, x: m.act(m.second(m.norm(x).tanh())),
    "convolution": lambda m, x: m.act(m.second(m.conv(m.norm(x)))),
    "mutation": mutate_after_contiguous,
}


@pytest.mark.parametrize("memory_format", [None, "channels_last", "contiguous"], ids=str)
@pytest.mark.parametrize("name", USERS)
def test_users_of_a_channels_last_group_norm_get_eager_strides(name, memory_format, device):
    model = CustomForwardModel(USERS[name], norm=nn.GroupNorm(1, 3), second=nn.BatchNorm2d(3))
    with force_memory_format(memory_format):
        kernel_calls = assert_same_step(
            *make_fused_and_eager_models(model.to(device)), to_channels_last(make_images(device))
        )
    assert kernel_calls.norm_count == 2


def test_corrected_strides_follow_dynamic_sizes(device):
    model = CustomForwardModel(USERS["norm"], norm=nn.GroupNorm(1, 3), second=nn.BatchNorm2d(3))
    fused, eager = make_fused_and_eager_models(model.to(device))
    for size in 6, 7, 9:
        assert (
            assert_same_step(fused, eager, to_channels_last(make_images(device, size))).norm_count
            == 2
        )
    assert fused.fusion_report.captures == 2


def test_corrected_strides_under_autocast_match_eager(device):
    model = CustomForwardModel(lambda m, x: m.act(m.conv(m.norm(x))), norm=nn.GroupNorm(1, 3))
    fused, eager = make_fused_and_eager_models(model.float().to(device))
    x = to_channels_last(make_images(device).float())
    with torch.autocast(device, torch.bfloat16), profile_kernels() as kernel_calls:
        assert_close(fused(x), eager(x), check_stride=True, rtol=0.03, atol=0.03)
    assert (kernel_calls.norm_count, kernel_calls.prelu_count) == (1, 1)


def test_view_of_a_group_norm_raises_only_where_eager_does(device):
    def run(model):
        try:
            return model(x)
        except RuntimeError as error:
            assert "view size is not compatible" in str(error)

    x = to_channels_last(make_images(device))
    model = CustomForwardModel(lambda m, x: m.norm(x).view(2, -1), norm=nn.GroupNorm(1, 3))
    assert_close(*map(run, make_fused_and_eager_models(model.to(device))))


def test_probe_is_cached_and_has_no_side_effects(device):
    norm_probe._measure_norm.cache_clear()
    x, saved = to_channels_last(make_images(device)), []
    models = [
        make_fused_and_eager_models(nn.BatchNorm2d(3).double().to(device))[0] for _ in range(2)
    ]
    random_state = torch.get_rng_state()
    with (
        mock.patch.object(norm_probe, "_run_norm", wraps=norm_probe._run_norm) as run_norm,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        for model in models:
            model(x)
    assert run_norm.call_count == 1
    assert all(t.shape == x.shape for t in saved if t.dim() == 4)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [model.num_batches_tracked.item() for model in models] == [1, 1]


def mask_after_relu(m, h):
    h = h.relu().abs()
    h[:, :, 2:4, 2:4] = -torch.inf
    return h


# The operations before the pool, and whether the pool may run in another memory format.
POOL_INPUTS = {
    "masked": (lambda m, h: h + m.mask, False),
    "prelu": (lambda m, h: m.act(h + m.mask), False),
    "relu-then-mutation": (mask_after_relu, False),
    "relu": (lambda m, h: m.relu(h + m.mask), True),
    "relu6": (lambda m, h: F.hardtanh(h + m.mask, 0.0, 6.0), True),
    "relu-then-pool": (lambda m, h: F.max_pool2d((h + m.mask).relu(), 1), True),
}


@pytest.mark.parametrize("memory_format", ["channels_last", "contiguous"])
@pytest.mark.parametrize("name", POOL_INPUTS)
def test_max_pool_keeps_its_format_if_a_window_may_be_negative_infinity(
    name, memory_format, device
):
    prepare_input, may_change = POOL_INPUTS[name]
    original_format = (
        torch.contiguous_format if memory_format == "channels_last" else torch.channels_last
    )
    model = CustomForwardModel(
        lambda m, x: F.max_pool2d(prepare_input(m, m.conv(x)), 2), act=nn.PReLU()
    )
    model.register_buffer("mask", torch.zeros(2, 3, 6, 6))
    model.mask[:, :, 2:4, 2:4] = -torch.inf
    fused, eager = make_fused_and_eager_models(
        model.to(device, torch.float32, memory_format=original_format)
    )
    x = make_images(device).to(torch.float32, memory_format=original_format).requires_grad_()
    with (
        force_memory_format(memory_format),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        outputs = fused(x), eager(x)
    pool = outputs[0].grad_fn
    while "MaxPool" not in pool.name():
        pool = pool.next_functions[0][0]
    assert pool._saved_self.is_contiguous(memory_format=original_format) != may_change
    assert_close(*(torch.autograd.grad(out, x, torch.ones_like(out)) for out in outputs))


def test_max_pool_after_unbounded_norm_gets_eager_strides(device):
    model = CustomForwardModel(
        lambda m, x: F.max_pool2d(m.norm(x), 2).sum(), norm=nn.InstanceNorm2d(3)
    )
    x = to_channels_last(make_images(device)).requires_grad_()
    with profile_kernels() as kernel_calls:
        pools = [
            variant(x).grad_fn.next_functions[0][0]
            for variant in make_fused_and_eager_models(model.to(device))
        ]
    assert kernel_calls.norm_count == 1
    assert pools[0]._saved_self.stride() == pools[1]._saved_self.stride()
