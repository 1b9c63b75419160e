"""Splits, pixel shuffles and empty pads inside a channels-last region."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.fused import (
    CustomForwardModel,
    assert_same_step,
    force_memory_format,
    make_fused_and_eager_models,
    make_images,
    profile_kernels,
)

pytestmark = pytest.mark.usefixtures("exact_convolutions")


def run_partial_block(m, x):
    first, second = m.relu(m.wide(x)).split([9, 3], dim=1)
    return m.narrow(torch.cat([first, second + m.act(m.conv(second))], 1))


# Each forward, with its largest region's convolution count.
CASES = {
    "split": (run_partial_block, 3),
    "unused pieces": (lambda m, x: m.conv(torch.chunk(m.wide(x), 4, -3)[-1]), 2),
    "piece as output": (lambda m, x: m.wide(x).chunk(4, 1)[1], 1),
    "piece with an outside user": (
        lambda m, x: m.conv((p := m.wide(x).chunk(4, 1))[0]) + p[3].mT,
        2,
    ),
    "mutated base": (
        lambda m, x: m.conv((h := m.wide(x)).chunk(4, 1)[0] * 2) + m.narrow(h.mul_(2)),
        2,
    ),
    "pixel shuffle": (lambda m, x: m.conv(m.relu(F.pixel_shuffle(m.wide(x), 2))), 2),
    "final pixel shuffle": (lambda m, x: F.pixel_shuffle(m.wide(x), 2), 1),
    "empty pad": (lambda m, x: m.other(F.pad(m.conv(x), [0] * 4, "replicate")), 2),
    "pad": (lambda m, x: m.other(F.pad(m.conv(x), [0, 1, 0, 0], "replicate")), 1),
}


def make_model(name, device):
    layers = {"wide": nn.Conv2d(3, 12, 1), "narrow": nn.Conv2d(12, 3, 1)}
    return CustomForwardModel(CASES[name][0], **layers).to(device)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_operation_in_region_matches_eager(name, layout, device):
    fused, eager = make_fused_and_eager_models(make_model(name, device).to(memory_format=layout))
    counts = []
    with force_memory_format(lambda r: counts.append(len(r.convolutions)) or "channels_last"):
        assert_same_step(fused, eager, make_images(device).to(memory_format=layout))
    assert layout is torch.channels_last or max(counts) == CASES[name][1]


def test_split_in_region_has_one_backward_node(device):
    fused, _ = make_fused_and_eager_models(make_model("split", device))
    with force_memory_format("channels_last"):
        out = fused(make_images(device))
    with profile_kernels() as kernel_calls:
        out.sum().backward()
    assert kernel_calls.names.count("SplitWithSizesBackward0") == 1
