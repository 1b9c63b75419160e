"""The report counts the layers that run on the kernels, and gives the real cause for the others."""

import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.fused import CustomForwardModel, make_images, profile_kernels
from torch_paddle_ops import compare, convert, fuse
from torch_paddle_ops.fusion import FusionStatus
from torch_paddle_ops.nn import NormPReLU


def run_fused(model):
    """Returns the report, after checking its count of norms against the profiler's."""
    fuse(model.double())
    with profile_kernels() as kernel_calls:
        model(make_images())
    report = model.fusion_report
    assert report.counts["norms"].on_kernels == kernel_calls.norm_count
    return report


def get_counts(report):
    return [report.counts["norms"], report.counts["activations"]]


def get_location(function, line_offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + line_offset}"


def make_unit(activation):
    return nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3), activation)


def test_first_line_counts_each_call():
    def forward(m, x):
        return m.relu(m.second(m.relu(m.first(x)) + 1)).tanh()

    model = CustomForwardModel(forward, first=nn.BatchNorm2d(3), second=nn.GroupNorm(1, 3))
    assert str(fuse(model).fusion_report).startswith("The model has not been called yet.\n")
    report = run_fused(model)
    assert get_counts(report) == [(2, 0), (2, 1)]
    assert str(report).startswith(
        "On our kernels: 2 of 2 norms, 2 of 3 activations, 0 of 0 convolutions; "
        "1 left to PyTorch.\n"
    )


def test_report_without_match_is_not_empty():
    report = run_fused(nn.Sequential(nn.Linear(6, 6), nn.Tanh()))
    assert str(report) == (
        "On our kernels: 0 of 0 norms, 0 of 1 activations, 0 of 0 convolutions; 1 left to PyTorch."
    )


def apply_mish(m, x):
    x = m.norm(F.conv2d(x, m.conv.weight))
    return F.mish(x)


def apply_mish_after_bias(m, x):
    x = m.norm(m.conv(x))
    return F.mish(x)


def reuse_norm(m, x):
    x = m.norm(x)
    return x.relu() * x


def broadcast_residual(m, x):
    out = m.norm(x)
    return out + x[:1]


@pytest.mark.parametrize(
    ("forward", "status", "reason"),
    [
        (apply_mish, "STANDALONE_KERNEL", "the kernel cannot apply the mish after it"),
        (apply_mish_after_bias, "FUSED", "the kernel cannot apply the mish after it"),
        (
            reuse_norm,
            "STANDALONE_KERNEL",
            "the relu after it is not fused: its input has another user",
        ),
        (
            broadcast_residual,
            "STANDALONE_KERNEL",
            "the add after it is not fused: the sum broadcasts, or adds a tensor to itself",
        ),
    ],
)
def test_reason_names_next_operation_and_its_line(forward, status, reason):
    record = run_fused(CustomForwardModel(forward, norm=nn.BatchNorm2d(3)))[-1]
    assert record.status is FusionStatus[status]
    assert record.reason == f"{reason}, at {get_location(forward, 2)}"


def read_item(m, x):
    x = m.relu(m.norm(x))
    return x * x.max().item()


def add_child(m, x):
    x = m.relu(m.norm(x))
    m.add_module("extra", m.skip)
    return x


def branch_on_data(m, x):
    x = m.relu(m.norm(x))
    if x.sum() > 0:
        x = x + 1
    return x


@pytest.mark.parametrize("forward", [read_item, add_child, branch_on_data])
def test_declined_capture_gives_line_of_user_code(forward):
    report = run_fused(CustomForwardModel(forward, norm=nn.BatchNorm2d(3)))
    location = get_location(forward, 2)
    assert str(report).splitlines()[1].endswith(f" at {location}.")
    unused, norm = report
    assert (unused.status, norm.status) == (FusionStatus.NOT_CALLED, FusionStatus.STANDALONE_KERNEL)
    assert norm.reason.startswith("the model ") and norm.reason.endswith(location)
    assert get_counts(report) == [(1, 0), (0, 1)]


def test_uncaptured_layers_have_their_own_status():
    model = convert(nn.Sequential(nn.BatchNorm2d(3), nn.PReLU()))
    model[0].register_full_backward_pre_hook(lambda module, grad_outputs: None)
    report = run_fused(model)
    with profile_kernels() as kernel_calls:
        model(make_images())
    assert [(record.prelu, record.status, record.reason) for record in report] == [
        ("1", FusionStatus.STANDALONE_KERNEL, "0 has a hook"),
        ("0", FusionStatus.NOT_FUSED, "a backward or global hook, or a tracer, is active"),
    ]
    assert get_counts(report) == [(0, 1), (kernel_calls.prelu_count, 0)]


def test_norm_prelu_layer_counts_as_fused():
    layers = NormPReLU(nn.BatchNorm2d(3), nn.PReLU()), NormPReLU(nn.GroupNorm(1, 3), nn.Mish())
    report = run_fused(nn.Sequential(*layers))
    assert [*map(str, report)] == ["0.activation: fused with 0.norm"]
    assert get_counts(report) == [(2, 0), (1, 1)]


def test_counts_describe_only_latest_call():
    model = nn.Sequential(make_unit(nn.ReLU()), make_unit(nn.ReLU()))
    report = run_fused(model)
    with model[0][2].register_forward_hook(lambda *_: None):
        model(make_images())
        assert get_counts(report) == [(2, 0), (1, 1)]
    model(make_images())
    assert get_counts(report) == [(2, 0), (2, 0)]


def test_compare_counts_only_fused_chains():
    model = nn.Sequential(make_unit(nn.Mish()), make_unit(nn.Mish()), make_unit(nn.ReLU()))
    result = compare(model, torch.randn(2, 3, 6, 6), seconds=0, progress=False)
    assert str(result).endswith(
        "On our kernels: 3 of 3 norms, 1 of 3 activations, 0 of 3 convolutions; "
        "5 left to PyTorch.\n"
        "Fused 1 of 3 chains.\n"
        "0.1, 1.1: standalone kernel (the kernel cannot apply the mish after it)"
    )
    report = pickle.loads(pickle.dumps(result)).fusion_report
    assert str(report) == str(run_fused(model)) and report.captures == 1
