"""A network with real weights, from the Hugging Face hub."""

import pytest
import torch
from sklearn.datasets import load_sample_images
from torch.testing import assert_close

from tests.support.fused import make_fused_and_eager_models, profile_kernels


@pytest.fixture
def photographs(device):
    pixels = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    resized = torch.nn.functional.interpolate(pixels.permute(0, 3, 1, 2) / 255, 64, mode="area")
    return ((resized - 0.45) / 0.225).contiguous().to(device)


def test_fused_resnet50_matches_eager_logits_and_loss_curve(photographs, device):
    transformers = pytest.importorskip("transformers")
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    fused, eager = make_fused_and_eager_models(model.to(device))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.no_grad():
            for _ in range(2):  # two calls capture every capturable submodule
                actual, expected = fused(photographs).logits, eager(photographs).logits
                assert_close(actual, expected, atol=1e-4, rtol=1e-4)
            with profile_kernels() as kernel_calls:
                fused(photographs)
        assert (kernel_calls.norm_count, kernel_calls.aten_ops) == (53, set())

        # With a batch of two, float32 rounding errors would grow with each step.
        loss_curves, labels, float64_inputs = (
            [],
            torch.tensor([1, 2], device=device),
            photographs.double(),
        )
        for variant in fused, eager:
            optimizer, losses = torch.optim.SGD(variant.train().double().parameters(), 1e-3), []
            for _ in range(3):
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(variant(float64_inputs).logits, labels)
                loss.backward(), optimizer.step(), losses.append(loss.item())
            loss_curves.append(losses)
    assert all(
        "kernel to itself" in record.reason or record.layers for record in fused.fusion_report
    )
    assert loss_curves[0] == pytest.approx(loss_curves[1], rel=1e-7)
    assert loss_curves[0][-1] < loss_curves[0][0]
