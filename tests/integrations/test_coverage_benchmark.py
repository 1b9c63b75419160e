"""python -m benchmarks.coverage counts what runs on the kernels, and detects a wrong result."""

import sys

import pytest
import torch
from torch import nn

pytest.importorskip("matplotlib")

from benchmarks import page
from benchmarks.coverage import __main__ as coverage
from benchmarks.coverage import measurement
from benchmarks.coverage.models import MODELS, Case
from torch_paddle_ops import fuse


def make_tiny_case():
    """A spatial size of 1 leaves the group norm to PyTorch. The Tanh is beside no norm."""
    fusable = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 4)
    model = nn.Sequential(*fusable, nn.GroupNorm(1, 4), nn.ReLU(), nn.Tanh())
    return Case(model, (torch.randn(2, 3, 4, 4),))


@pytest.fixture(autouse=True)
def _select_tiny_model(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "tiny", make_tiny_case)
    monkeypatch.setattr(sys, "argv", ["", "tiny", "--device", "cpu", "--out", str(tmp_path)])


def test_coverage_result_file_drops_into_the_page(tmp_path):
    coverage.main()
    text = page.render_page("<!-- summary: coverage-cpu -->\n<!-- end -->", tmp_path)
    assert "| tiny | 1 of 2 | 1 of 2 |" in text and "| yes | agrees |" in text


def test_coverage_with_wrong_result_exits_with_error(monkeypatch, capsys):
    def fuse_with_error(model):
        model[1].eps *= 2
        return fuse(model)

    monkeypatch.setattr(measurement, "fuse", fuse_with_error)
    with pytest.raises(SystemExit, match="1"):
        coverage.main()
    assert "too large" in capsys.readouterr().out
