"""Adds the fusion pattern of docs/contributing.md as one new file."""

import re
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from tests.support.fused import (
    assert_same_step,
    compile_without_inductor,
    make_fused_and_eager_models,
    make_images,
    profile_kernels,
)
from tests.support.processes import ROOT
from torch_paddle_ops.graph import patterns

KERNEL = "paddle_ops::reduce_mean_forward"


@pytest.fixture(autouse=True)
def _add_example_pattern(tmp_path, monkeypatch):
    page = (ROOT / "docs/contributing.md").read_text()
    source = re.search(r"## Adding a fusion pattern.*?```py\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "global_pool.py").write_text(source)
    monkeypatch.setattr(patterns, "__path__", [*patterns.__path__, str(tmp_path)])
    patterns.load_patterns.cache_clear()
    yield
    patterns.load_patterns.cache_clear()
    sys.modules.pop(f"{patterns.__name__}.global_pool", None)


def make_classifier(output_size=1):
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(output_size), nn.Flatten()
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize(("output_size", "is_fused"), [(1, True), (2, False)])
def test_example_pattern_under_fuse_matches_eager(output_size, is_fused, device):
    fused, eager = make_fused_and_eager_models(make_classifier(output_size).to(device))
    kernel_calls = assert_same_step(fused, eager, make_images(device))
    assert kernel_calls.names.count(KERNEL) == is_fused
    assert ("2: fused with 3" in str(fused.fusion_report)) == is_fused


def test_example_pattern_under_backend_is_lowered(device):
    model, x, targets = make_classifier().to(device), make_images(device), []

    def compile_and_record_targets(module, inputs):
        compiled = compile_without_inductor(module, inputs)
        targets.extend(node.target for node in module.graph.nodes)
        return compiled

    assert_close(torch.compile(model, backend=compile_and_record_targets)(x), model(x))
    assert torch.ops.paddle_ops.reduce_mean.default in targets


class ReadsPooledShape(nn.Module):
    def forward(self, x):
        pooled = F.adaptive_avg_pool2d(x, 1)
        return pooled.flatten(1) * x.new_ones(pooled.shape[1:]).sum() + pooled.size(0)


def test_match_with_a_queried_inner_shape_keeps_that_shape(device):
    fused, eager = make_fused_and_eager_models(ReadsPooledShape())
    for batch_size in 2, 3:  # the second makes the size symbolic, and so a node of the graph
        x = torch.randn(batch_size, 3, 4, 4, device=device)
        with profile_kernels() as kernel_calls:
            assert_close(fused(x), eager(x))
    assert fused.fusion_report.captures == 2 and KERNEL not in kernel_calls.names
