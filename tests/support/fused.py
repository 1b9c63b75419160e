"""Compares a fused model with its eager copy, and records which kernels it calls."""

import copy
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import nn
from torch.testing import assert_close

from torch_paddle_ops import backend, fuse
from torch_paddle_ops.graph.layout import cost_model
from torch_paddle_ops.graph.layout.implementations import Kernel


@dataclass
class KernelProfile:
    names: list = field(default_factory=list)  # names of all called operators
    prelu_count: int = 0  # calls of the PReLU forward kernels
    norm_count: int = 0  # calls of norm_forward, which also runs sums without a norm
    bias_count: int = 0  # forward calls of either kernel that received a layer's bias
    inplace_count: int = 0  # in-place PReLU calls
    grad_sum_count: int = 0  # backward calls that received two output gradients

    @property
    def aten_ops(self):
        """The names of the ATen norm and PReLU operators that were called."""
        return {name for name in self.names if re.match(r"aten::.*(_norm|prelu)", name)}


@contextmanager
def profile_kernels():
    """Uses the profiler, because a fused model runs its eager forward under a dispatch mode."""
    kernel_calls = KernelProfile()
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield kernel_calls
    # `function_events` would first build a tree of Python objects, which takes far longer.
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        kernel_calls.names.append(name := event.name())
        if name in ("paddle_ops::prelu_forward", "paddle_ops::prelu_overwrite"):
            kernel_calls.prelu_count += 1
            kernel_calls.bias_count += bool(event.shapes()[3])
            kernel_calls.inplace_count += name.endswith("overwrite")
        elif name == "paddle_ops::norm_forward":
            kernel_calls.norm_count += 1
            kernel_calls.bias_count += bool(event.shapes()[2])
        elif name in ("paddle_ops::norm_backward", "paddle_ops::norm_backward_reduce"):
            kernel_calls.grad_sum_count += bool(event.shapes()[-2])


def compile_without_inductor(module, inputs):
    """Runs the backend's rewrite and AOTAutograd, but not Inductor."""
    backend.rewrite_graph(module)
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


def make_fused_and_eager_models(model, inplace=False):
    """Returns `model`, fused, and an unfused copy of it."""
    eager = copy.deepcopy(model)
    return fuse(model, inplace), eager


def run_training_step(model, x, second_order=True):
    """Returns the output, its strides, the first and second derivatives, and the state dict."""
    x = x.detach().clone().requires_grad_()
    out = model(x)
    grad_inputs = [x, *(p for p in model.parameters() if p.requires_grad)]
    results = {"out": out, "strides": out.stride()}
    if out.requires_grad:
        options = {"allow_unused": True, "retain_graph": True}
        results["first"] = torch.autograd.grad(out.sin().sum(), grad_inputs, **options)
        if second_order:
            (dx,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True, **options)
            if dx is not None:
                results["second"] = torch.autograd.grad(dx.square().sum(), grad_inputs, **options)
    return results | {"state": copy.deepcopy(model.state_dict())}


def assert_same_step(fused, eager, x, second_order=True, **tolerances):
    """Compares one training step of both models, and returns the fused model's KernelProfile."""
    seed = torch.initial_seed()
    torch.manual_seed(seed)
    with profile_kernels() as kernel_calls:
        actual = run_training_step(fused, x, second_order)
    torch.manual_seed(seed)
    assert_close(actual, run_training_step(eager, x, second_order), **tolerances)
    return kernel_calls


def make_images(device="cpu", size=6):
    return torch.randn(2, 3, size, size, device=device, dtype=torch.float64)


def make_prelu(channels=3):
    layer = nn.PReLU(channels)
    nn.init.uniform_(layer.weight, -1, 1)
    return layer


def randomize_state(module, low=0.5):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(low, 1.5)
    return module


def make_conv_prelu(*extra_layers):
    """Returns a convolution, a PReLU and `extra_layers`, for inputs from `make_images`."""
    return nn.Sequential(nn.Conv2d(3, 3, 1), make_prelu(), *extra_layers).double()


class CustomForwardModel(nn.Module):
    """Layers for inputs from `make_images`. Its forward calls `forward_function(self, x)`."""

    def __init__(self, forward_function, **attributes):
        super().__init__()
        self.forward_function = forward_function
        self.conv, self.other, self.act = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), make_prelu()
        self.relu, self.skip, self.drop = nn.ReLU(inplace=True), nn.Identity(), nn.Dropout(0.0)
        for name, value in attributes.items():
            setattr(self, name, value)
        self.double()

    def forward(self, x):
        return self.forward_function(self, x)


class CubeFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3 / 8

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * 3 * ctx.saved_tensors[0] ** 2 / 8


def force_memory_format(name):
    """Mocks the cost model, so that every region on any device uses the memory format `name`."""
    select_format = name if callable(name) else lambda region: name

    def supports_channels_last(device, choice):
        is_float64 = choice.layer.dtype == torch.float64
        return not (
            device.type == "cuda" and is_float64 and isinstance(choice.implementation, Kernel)
        )

    return mock.patch.multiple(
        cost_model, supports_channels_last=supports_channels_last, choose_format=select_format
    )


NORMS = {
    "batch": lambda: nn.BatchNorm2d(3),
    "batch, averaging": lambda: nn.BatchNorm2d(3, momentum=None),
    "batch, bare": lambda: nn.BatchNorm2d(3, affine=False, track_running_stats=False),
    "instance": lambda: nn.InstanceNorm2d(3),
    "instance, tracking": lambda: nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
    "one group": lambda: nn.GroupNorm(1, 3),
    "three groups": lambda: nn.GroupNorm(3, 3),
}


def make_norm_model(forward_function, norm="batch", **extra):
    return CustomForwardModel(forward_function, norm=randomize_state(NORMS[norm]()), **extra)


def assert_one_kernel(model, x, layer_count, inplace=False):
    """Checks training mode, then evaluation mode with and without gradients."""
    fused, eager = make_fused_and_eager_models(model.to(x.device), inplace)
    for training in True, True, False:
        kernel_calls = assert_same_step(fused.train(training), eager.train(training), x)
        assert (kernel_calls.norm_count, kernel_calls.prelu_count) == (1, 0)
        assert [
            len(record.layers) + 1
            for record in fused.fusion_report
            if "called" not in record.reason
        ] == [layer_count]
    with torch.no_grad():
        assert_close(fused(x), eager(x), check_stride=True)
        with profile_kernels() as kernel_calls:
            fused(x)
    assert (kernel_calls.norm_count, kernel_calls.aten_ops) == (1, set())
    return fused
