"""`x * sigmoid(x)` after a norm runs as the kernels' SiLU."""

import pytest
import torch
from torch import nn

from tests.support.fused import (
    CustomForwardModel,
    assert_same_step,
    make_fused_and_eager_models,
    make_images,
)

EXPRESSIONS = {
    "function": (lambda y, x: y * torch.sigmoid(y), True),
    "method_after_sum": (lambda y, x: (z := y + x).sigmoid().mul(z), True),
    "other_factor": (lambda y, x: x * y.sigmoid(), False),
    "reused_sigmoid": (lambda y, x: y * (gate := y.sigmoid()) + gate, False),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_product_with_sigmoid_is_fused_only_if_swish(name, device):
    expression, is_swish = EXPRESSIONS[name]
    model = CustomForwardModel(
        lambda m, x: expression(m.norm(m.conv(x)), x), norm=nn.BatchNorm2d(3)
    )
    fused, eager = make_fused_and_eager_models(model.to(device))
    kernel_calls = assert_same_step(fused, eager, make_images(device), second_order=False)
    assert kernel_calls.norm_count == 1
    assert {"aten::sigmoid", "aten::silu"}.isdisjoint(kernel_calls.names) == is_swish
    assert fused.fusion_report.counts["activations"] == (int(is_swish), int(not is_swish))
