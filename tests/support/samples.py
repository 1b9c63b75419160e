"""Small calls of each op, with their PyTorch references, for the autograd and tooling tests."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from tests.support.norm_reference import compute_reference_norm
from tests.support.reference import ops
from torch_paddle_ops import functional as F
from torch_paddle_ops import nn


class Sample(NamedTuple):
    kernel: str
    custom_op: Callable
    reference_function: Callable
    shapes: list

    def make_inputs(self, device, dtype=torch.float64, requires_grad=True):
        draw = (lambda s: torch.rand(s) + 0.5) if "pow" in self.kernel else torch.randn
        return [
            draw(shape).to(device, dtype).requires_grad_(requires_grad) for shape in self.shapes
        ]


def lerp_in_place(x, y, w=0.3):
    return F.lerp_(x.clone(), y, w)


def prelu_per_element(x, a):
    return torch.prelu(x.flatten(1), a.flatten()).view_as(x)


def make_running_stats(x):
    """Returns constant statistics of x's tensor type, because DTensors cannot mix with tensors."""
    return x.new_full((3,), 0.3), x.new_full((3,), 1.7)


X, C = (2, 3, 4), (3,)
SAMPLES = {
    "prelu all": Sample("prelu", lambda x, a: ops.prelu(x, a), torch.prelu, [X, (1,)]),
    "prelu channel": Sample("prelu", lambda x, a: F.prelu(x, a), torch.prelu, [X, (3,)]),
    "prelu last": Sample(
        "prelu", lambda x, a: F.prelu(x, a, "NLC"), lambda x, a: torch.prelu(x.mT, a).mT, [X, (4,)]
    ),
    "prelu element": Sample(
        "prelu", lambda x, a: ops.prelu(x, a, "element"), prelu_per_element, [X, (3, 4)]
    ),
    "prelu bias": Sample(
        "prelu",
        lambda x, a, b: ops.prelu(x, a, bias=b),
        lambda x, a, b: torch.prelu(x + b[:, None], a),
        [X, (1,), (3,)],
    ),
    "batch norm": Sample(
        "norm",
        lambda x, w, b, a: ops.batch_norm_prelu(x, None, None, w, b, True, 0.1, 1e-5, a),
        lambda x, w, b, a: compute_reference_norm(x, None, None, w, b, a),
        [X, C, C, C],
    ),
    "frozen batch norm": Sample(
        "norm",
        lambda x, w, a: F.batch_norm_prelu(x, *make_running_stats(x), w, alpha=a),
        lambda x, w, a: compute_reference_norm(
            x, None, None, w, None, a, statistics=make_running_stats(x)
        ),
        [X, C, (1,)],
    ),
    "group norm": Sample(
        "norm",
        lambda x, r, a: F.group_norm_prelu(x, 2, alpha=a, residual=r),
        lambda x, r, a: compute_reference_norm(x, r, None, None, None, a, groups=2),
        [(2, 4, 3), (2, 4, 3), (4,)],
    ),
    "lerp": Sample("lerp", lambda x, y, w: ops.lerp(x, y, w), torch.lerp, [X, (3, 1), (4,)]),
    "lerp number": Sample(
        "lerp", lambda x, y: F.lerp(x, y, 0.7), lambda x, y: x.lerp(y, 0.7), [X, (4,)]
    ),
    "lerp_": Sample("lerp", lerp_in_place, torch.lerp, [X, X, (4,)]),
    "lerp_ number": Sample(
        "lerp", lambda x, y: lerp_in_place(x, y), lambda x, y: x.lerp(y, 0.3), [X, (4,)]
    ),
    "pow": Sample("elementwise_pow", lambda x, y: F.pow(x, y), torch.pow, [X, (4,)]),
    "pow axis": Sample(
        "elementwise_pow",
        lambda x, y: ops.elementwise_pow(x, y, 1),
        lambda x, y: x[:, None] ** y,
        [(3,), X],
    ),
    "pow root": Sample("elementwise_pow", lambda x: ops.elementwise_pow(x, 0.5), torch.sqrt, [X]),
    "pow number": Sample("elementwise_pow", lambda x: F.pow(x, 2.2), lambda x: x**2.2, [X]),
    "sum": Sample("reduce_sum", lambda x: ops.reduce_sum(x, [-1]), lambda x: x.sum(-1), [X]),
    "mean": Sample(
        "reduce_mean", lambda x: F.mean(x, (1, 2), True), lambda x: x.mean((1, 2), True), [X]
    ),
    "max": Sample("reduce_max", lambda x: F.max(x, -1), lambda x: x.amax(-1), [X]),
    "min": Sample("reduce_min", lambda x: ops.reduce_min(x), lambda x: x.amin(), [X]),
}
each_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


class AllLayersModel(torch.nn.Module):
    """Every layer of the package except NormPReLU, for inputs of shape [N, 3, 6, 6]."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 4, 1)
        self.prelus = torch.nn.Sequential(
            nn.PReLU(4), nn.PReLU(6, data_format="NHWC"), nn.PReLU((4, 6, 6))
        )
        self.mix, self.blend = nn.Lerp(4, 0.3), nn.Lerp(init=0.8, learnable=False)
        self.gem, self.gamma, self.square = (
            nn.Pow(init=1.5),
            nn.Pow(4, 0.9),
            nn.Pow(init=2, learnable=False),
        )
        self.sum, self.mean, self.max, self.min = (
            nn.ReduceSum(-1),
            nn.ReduceMean([2, 3]),
            nn.ReduceMax(-1),
            nn.ReduceMin(-1),
        )

    def forward(self, x):
        x = self.conv(x)
        x = self.blend(x, self.mix(self.prelus(x), x))
        x = self.gamma(self.gem(self.square(x) + 0.5))
        return self.mean(x) + self.max(self.sum(x)) + self.min(self.min(x))


def compute_output_and_gradients(function, inputs, parameters=()):
    out = function(*inputs)
    grad_output = (
        torch.linspace(-1, 2, out.numel(), device=out.device).to(out.dtype).view(out.shape)
    )
    return out, *torch.autograd.grad(out, [*inputs, *parameters], grad_output)


def run_model(model, x, call=None):
    return compute_output_and_gradients(
        model if call is None else call, [x.detach().requires_grad_()], list(model.parameters())
    )
