"""Runs the porting guide's recipes as they are written, on files that Paddle writes."""

import pytest
import torch

from tests.support.checkpoints import (
    from_paddle,
    get_guide_block,
    paddle,
    paddle_on_cpu,  # noqa: F401
    save_to_buffer,
)
from torch_paddle_ops import load_paddle

torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.usefixtures("paddle_on_cpu")


def run_recipe(marker):
    namespace = {"__name__": __name__}
    exec(get_guide_block(marker), namespace)
    return namespace


def save_network(name, directory):
    reference = getattr(paddle.vision.models, name)()
    paddle.save(reference.state_dict(), str(directory / f"{name}.pdparams"))
    return reference


def test_recipe_load_by_order_copies_weights(tmp_path, monkeypatch):
    reference = save_network("densenet121", tmp_path)
    monkeypatch.chdir(tmp_path)
    model = run_recipe("densenet121.pdparams")["model"]
    assert torch.equal(model.classifier.weight.T, from_paddle(reference.out.weight))


def test_recipe_fine_tuning_trains_from_loaded_backbone(tmp_path, monkeypatch):
    reference = save_network("resnet18", tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match=r"keys \['fc.weight', 'fc.bias'\], unexpected keys \[\]"):
        model = run_recipe("resnet18.pdparams")["model"]
    initial = from_paddle(reference.conv1.weight)
    assert 0 < (model.conv1.weight - initial).norm() < 0.1 * initial.norm()


def test_recipe_first_difference_finds_each_squeezenet_difference():
    find_first_difference = run_recipe("def find_first_difference")["find_first_difference"]
    reference, model = paddle.vision.models.squeezenet1_0(), torchvision.models.squeezenet1_0()
    load_paddle(model, save_to_buffer(reference.state_dict()), match="order")
    arguments = reference, model, torch.randn(1, 3, 224, 224)
    assert find_first_difference(*arguments).startswith("input of features.7.squeeze ")
    for layer in model.modules():
        layer.ceil_mode = False
    assert find_first_difference(*arguments).startswith("input of classifier.1 ")
    model.classifier[0].register_forward_hook(lambda layer, inputs, output: output * 0.5)
    assert find_first_difference(*arguments) is None
    model.features[3].expand3x3.padding_mode = "reflect"
    assert find_first_difference(*arguments).startswith("output of features.3.expand3x3 ")
