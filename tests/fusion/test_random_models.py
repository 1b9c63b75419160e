"""Random fused models match their eager copies through random sequences of changes."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.fused import (
    CubeFunction,
    force_memory_format,
    make_fused_and_eager_models,
    make_prelu,
    profile_kernels,
    randomize_state,
    run_training_step,
)

pytestmark = pytest.mark.usefixtures("exact_convolutions")
CHANNELS = 3


def draw_convolution(rng):
    kind = rng.choice([nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d])
    size, groups = rng.choice([1, 3]), rng.choice([1, 1, CHANNELS])
    return kind(CHANNELS, CHANNELS, size, padding=size // 2, groups=groups, bias=rng.random() < 0.9)


def draw_activation(rng):
    return make_prelu(rng.choice([1, CHANNELS]))


def draw_norm(rng):
    affine, track_running_stats = rng.random() < 0.7, rng.random() < 0.6
    momentum = rng.choice([0.1, 0.5, None])
    kinds = [
        *[nn.BatchNorm2d(CHANNELS, 1e-2, momentum, affine, track_running_stats)] * 2,
        nn.InstanceNorm2d(CHANNELS, 1e-2, momentum, affine, track_running_stats),
        nn.GroupNorm(rng.choice([1, CHANNELS]), CHANNELS, 1e-2, affine),
    ]
    return randomize_state(rng.choice(kinds))


def draw_other_layer(rng):
    return rng.choice(
        [
            draw_norm(rng),
            nn.Sequential(draw_convolution(rng), draw_activation(rng), draw_norm(rng)),
            nn.Dropout(rng.choice([0, 0.5])),
            nn.Identity(),
            nn.Tanh(),
            nn.Sequential(draw_convolution(rng), nn.LeakyReLU(0.1, inplace=True)),
        ]
    )


# Each takes the block, its input and a layer's output, and returns the block's next value.
def activate(m, x, h):
    return m.act(h)


def use_twice(m, x, h):
    return m.act(h) + h.sin()


def activate_functionally(m, x, h):
    return F.prelu(h, m.act.weight * 0.5)


def add_residual(m, x, h):
    return m.act(h + x)


def add_residual_in_place(m, x, h):
    h += x
    return m.act(h)


def mutate_through_view(m, x, h):
    h[:, 1].mul_(3)
    return m.act(h)


def mutate_output(m, x, h):
    out = m.act(h)
    out.transpose(1, 2)[:, 0] += 1
    return out


def mutate_bias(m, x, h):
    if m.layer.bias is not None:
        m.layer.bias.data.mul_(0.9)
    return m.act(h)


def reuse_layer(m, x, h):
    return m.act(m.layer(m.act(h)))


def activate_transposed(m, x, h):
    return m.act(h.mT).mT


def activate_chunks(m, x, h):
    return torch.cat([m.act(chunk) for chunk in h.chunk(2, -1)], -1)


def branch_on_mode(m, x, h):
    return m.act(h) if m.training else m.act(h) - h


def branch_on_size(m, x, h):
    return m.act(h) if h.size(2) > 4 else m.act(h * 2)


def gate_in_no_grad(m, x, h):
    with torch.no_grad():
        gate = m.act(m.layer(x)).sigmoid()
    return m.act(h) * gate


def add_and_relu(m, x, h):
    h += x
    return F.relu(h, inplace=True)


def add_and_leaky_relu(m, x, h):
    return F.leaky_relu(x + h, 0.2)


def apply_dropout(m, x, h):
    return m.act(F.dropout(h, 0.5, m.training))


def reuse_norm(m, x, h):
    return m.act(h + m.norm(x))


def use_output_twice(m, x, h):
    out = m.act(h + x)
    return m.layer(out).tanh() + out


def mutate_residual(m, x, h):
    residual = x * 2
    out = m.act(h + residual)
    return out + residual.mul_(0.5)


def branch_on_data(m, x, h):
    return m.act(h) if x.mean() > 0 else m.act(-h)


def apply_autograd_function(m, x, h):
    return CubeFunction.apply(m.act(h).tanh())


def register_tensor_hook(m, x, h):
    if h.requires_grad:
        h.register_hook(lambda grad_output: grad_output * 2)
    return m.act(h)


def append_to_log(m, x, h):
    m.log.append(h.detach().sum())
    return m.act(h)


def apply_checkpoint(m, x, h):
    return checkpoint(m.inner, m.act(h), use_reentrant=False)


TRACEABLE = [
    *[activate] * 4,
    *(add_and_relu, add_and_leaky_relu, apply_dropout, reuse_norm, mutate_residual),
    *(use_twice, activate_functionally, add_residual, add_residual_in_place, mutate_through_view),
    *(mutate_output, mutate_bias, reuse_layer, activate_transposed),
    *(activate_chunks, branch_on_mode, branch_on_size, gate_in_no_grad, use_output_twice),
]
UNTRACEABLE = [
    branch_on_data,
    apply_autograd_function,
    register_tensor_hook,
    append_to_log,
    apply_checkpoint,
]


class Block(nn.Module):
    def __init__(self, rng, earlier_blocks):
        super().__init__()
        self.forward_function = rng.choice(TRACEABLE if rng.random() < 0.8 else UNTRACEABLE)
        self.layer, self.act, self.log = draw_convolution(rng), draw_activation(rng), []
        self.norm = draw_norm(rng) if rng.random() < 0.6 else nn.Identity()
        if self.forward_function is apply_checkpoint:
            self.inner = nn.Sequential(
                draw_convolution(rng), draw_activation(rng), draw_other_layer(rng)
            )
        if earlier_blocks and rng.random() < 0.3:
            name = rng.choice(["layer", "norm", "act"])
            setattr(self, name, getattr(rng.choice(earlier_blocks), name))
        earlier_blocks.append(self)

    def forward(self, x):
        return self.forward_function(self, x, self.norm(self.layer(x)))


class Branches(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return sum(branch(x) for branch in self.branches) / 2


def draw_model(rng):
    earlier_blocks = []

    def draw_submodule(depth):
        kind = rng.choice(["block"] * 3 + ["other"] + ["sequential", "branches"] * (depth < 2))
        if kind == "block":
            return Block(rng, earlier_blocks)
        if kind == "other":
            return draw_other_layer(rng)
        submodules = draw_submodule(depth + 1), draw_submodule(depth + 1)
        return nn.Sequential(*submodules) if kind == "sequential" else Branches(*submodules)

    # These layers get no hooks, so that every model has a bias and a norm that must be fused.
    last = nn.Sequential(
        *(nn.Conv2d(CHANNELS, CHANNELS, 1), draw_activation(rng), nn.Tanh()),
        *(nn.Conv2d(CHANNELS, CHANNELS, 1), nn.BatchNorm2d(CHANNELS, 1e-2), nn.Tanh()),
    )
    return nn.Sequential(draw_submodule(0), draw_submodule(0), last).double()


class Scenario:
    """Applies a sequence of changes and calls to `model`, determined by `seed`."""

    def __init__(self, model, seed, device):
        self.model, self.rng, self.device = model, random.Random(seed), device
        self.size, self.dtype, self.layout = [2, CHANNELS, 4, 4], torch.float64, None
        self.handles, self.log = [], []

    def apply_random_change(self):
        rng, model = self.rng, self.model
        submodule = rng.choice([m for child in model[:2] for m in child.modules()])
        change = rng.choice(["mode", "size", "dtype", "layout", "hook", "unhook", "freeze", "none"])
        if change == "mode":
            rng.choice([model, submodule]).train(rng.random() < 0.5)
        elif change == "size":
            self.size = [rng.randint(1, 3), CHANNELS, rng.choice([1, 4, 6]), rng.randint(2, 7)]
        elif change == "dtype":
            self.dtype = rng.choice([torch.float32, torch.float64])
            model.to(self.dtype)
        elif change == "layout":
            self.layout = torch.channels_last
        elif change == "hook":
            self.handles.append(
                rng.choice([self.add_logging_hook, self.add_offset_hook])(submodule)
            )
        elif change == "unhook" and self.handles:
            self.handles.pop().remove()
        elif change == "freeze":
            submodule.requires_grad_(False)

    def add_logging_hook(self, submodule):
        return submodule.register_forward_hook(
            lambda _, args, out: self.log.append(out.detach().clone())
        )

    def add_offset_hook(self, submodule):
        return submodule.register_forward_pre_hook(lambda _, args: args[0] + 0.5)

    def run_step(self):
        torch.manual_seed(self.rng.getrandbits(32))
        x = torch.randn(self.size, device=self.device, dtype=self.dtype)
        x = x.to(memory_format=self.layout or torch.preserve_format)
        mode = self.rng.choice([torch.enable_grad] * 4 + [torch.no_grad])

        def run():
            with mode(), profile_kernels() as kernel_calls:
                return run_training_step(self.model, x), kernel_calls

        if self.rng.random() < 0.2:
            with ThreadPoolExecutor(1) as pool:
                results, kernel_calls = pool.submit(run).result()
        else:
            results, kernel_calls = run()
        logs = [self.log, *(m.log for m in self.model.modules() if isinstance(m, Block))]
        effects = {"logs": copy.deepcopy(logs), "random": torch.rand(1, device=self.device)}
        self.log.clear()
        return results | effects, kernel_calls


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--cases") // 20))


@pytest.fixture
def _select_memory_format(seed):
    """Uses the real cost model, channels-last or contiguous, each for a third of the seeds."""
    name = [None, "channels_last", "contiguous"][seed % 3]
    with force_memory_format(name) if name else nullcontext():
        yield


@pytest.mark.usefixtures("_select_memory_format")
def test_random_model_matches_eager(seed, device):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    models = make_fused_and_eager_models(draw_model(rng).to(device), inplace=rng.random() < 0.5)
    fused, eager = (Scenario(model, seed, device) for model in models)
    for _ in range(5):
        fused.apply_random_change(), eager.apply_random_change()
        # Otherwise float32 rounding errors would accumulate.
        eager.model.load_state_dict(fused.model.state_dict())
        (actual, kernel_calls), (expected, _) = fused.run_step(), eager.run_step()
        tolerance = 1e-9 if fused.dtype == torch.float64 else 2e-3
        assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        assert kernel_calls.prelu_count >= 1, fused.model.fusion_report
        assert kernel_calls.bias_count >= 2, fused.model.fusion_report
        assert "paddle_ops::prelu_backward" in kernel_calls.names or "first" not in actual
        assert kernel_calls.norm_count >= 1, fused.model.fusion_report
        assert "paddle_ops::norm_backward" in kernel_calls.names or "first" not in actual
