"""load_paddle(match="order"), into models whose layers have other names."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.checkpoints import (
    assert_load_fails,
    assert_same_function,
    from_paddle,
    make_model_pair,
    paddle,
    paddle_nn,
    paddle_on_cpu,  # noqa: F401
    randomize_state,
    save_to_buffer,
)
from torch_paddle_ops import load_paddle, read_paddle

pytestmark = pytest.mark.usefixtures("paddle_on_cpu")
NETWORKS = [
    "resnet18",
    "resnext50_32x4d",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "shufflenet_v2_x0_5",
    "densenet121",
]


@pytest.mark.filterwarnings("ignore:When training")
@pytest.mark.parametrize("name", NETWORKS)
def test_load_paddle_vision_network_by_order_matches_paddle_output(name):
    """In float64, where dozens of batch norms do not magnify rounding."""
    torchvision = pytest.importorskip("torchvision")
    reference = getattr(paddle.vision.models, name)(num_classes=10)
    for tensor in reference.parameters():
        if tensor.ndim == 1:
            tensor.set_value(tensor + paddle.uniform(tensor.shape, tensor.dtype, -0.2, 0.2))
    x = torch.randn(4, 3, 67, 67)
    for layer in reference.sublayers():
        layer._momentum = 0.0  # with the batch's statistics, no activation vanishes
    reference(paddle.to_tensor(x.numpy()))
    with torch.device("meta"):
        model = getattr(torchvision.models, name)(num_classes=10)
    model = model.double().to_empty(device="cpu").eval()
    load_paddle(model, save_to_buffer(reference.state_dict()), match="order")
    reference.to(dtype="float64").eval()
    expected = from_paddle(reference(paddle.to_tensor(x[:2].double().numpy())))
    assert (expected[0] - expected[1]).abs().max() > 0.01  # the output depends on the input
    with torch.no_grad():
        assert_close(model(x[:2].double()), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("make_reference", "make_model", "pattern"),
    [
        (
            lambda: paddle_nn.Embedding(3, 3),
            lambda: nn.Linear(3, 3, bias=False),
            r"kind .* the embedding 'b' with weight \[3, 3\], .* the linear layer '1'",
        ),
        (
            lambda: paddle_nn.Conv2DTranspose(3, 3, 1),
            lambda: nn.Conv2d(3, 3, 1),
            "kind .* the transposed convolution 'b' .* the convolution '1'",
        ),
        (
            lambda: paddle_nn.GroupNorm(1, 3),
            lambda: nn.LayerNorm(3),
            "kind .* the group norm 'b' .* the layer norm '1'",
        ),
        (
            lambda: paddle_nn.Linear(3, 4),
            lambda: nn.Linear(4, 3),
            r"size .* 'b' with weight \[3, 4\], bias \[4\], .* '1' with weight \[4, 3\]",
        ),
    ],
    ids=["embedding", "transposed_convolution", "group_norm", "shape"],
)
@pytest.mark.parametrize("strict", [True, False])
def test_load_paddle_by_order_different_layer_names_first_pair(
    strict, make_reference, make_model, pattern
):
    reference = paddle_nn.Sequential(
        ("a", paddle_nn.PReLU()), ("b", make_reference()), ("c", paddle_nn.PReLU(2))
    )
    model = nn.Sequential(nn.PReLU(), make_model(), nn.PReLU(5))
    state = read_paddle(save_to_buffer({"net": reference.state_dict()}))["net"]
    for checkpoint in save_to_buffer(reference.state_dict()), state:
        assert_load_fails(model, checkpoint, f"\n  {pattern}[^\n]*$", strict=strict, match="order")


def test_load_paddle_by_order_without_parameter_names_compares_tensor_names():
    state = {key: value.numpy() for key, value in paddle_nn.BatchNorm1D(3).state_dict().items()}
    pattern = r"kind mismatch at layer 0 .*_mean \[3\].* the layer norm"
    assert_load_fails(nn.LayerNorm(3), save_to_buffer(state), pattern, strict=False, match="order")


def test_load_paddle_by_order_extra_layers_or_bias_require_non_strict():
    reference, full_model = make_model_pair()
    state, x = read_paddle(save_to_buffer(reference.state_dict())), torch.randn(2, 3)
    backbone = nn.ModuleDict({"backbone": copy.deepcopy(full_model[:3])})
    assert_load_fails(backbone, state, "unexpected key '3.weight'", match="order")
    with pytest.warns(UserWarning, match=r"missing keys \[\], unexpected keys \['3.weight', '3.b"):
        load_paddle(backbone, state, strict=False, match="order")
    assert_same_function(backbone["backbone"], reference[:3], x)

    model = nn.ModuleDict({"net": full_model, "head": nn.PReLU()})
    del state["3.bias"]
    assert_load_fails(model, state, "key 'net.3.bias'\n  missing key 'head._weight'", match="order")
    with pytest.warns(UserWarning, match=r"\['net.3.bias', 'head._weight'\], unexpected keys \[\]"):
        load_paddle(model, state, strict=False, match="order")
    assert torch.equal(full_model[3].weight.T, from_paddle(reference[3].weight))


def test_load_paddle_by_order_ignores_equal_layer_names():
    reference = randomize_state(paddle_nn.Sequential(*((n, paddle_nn.Linear(3, 3)) for n in "10")))
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    load_paddle(model, save_to_buffer(reference.state_dict()), match="order")
    assert_same_function(model, reference, torch.randn(2, 3))


def test_load_paddle_by_order_custom_parameters_pair_by_name_then_order():
    model = nn.ParameterDict([(name, torch.zeros(2)) for name in ("token", "gamma", "beta")])
    state = {name: torch.randn(2) for name in ("scale", "offset", "token")}
    load_paddle(model, state, match="order")
    expected = {"token": state["token"], "gamma": state["scale"], "beta": state["offset"]}
    assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_load_paddle_by_order_tied_head_needs_no_layer():
    reference = paddle_nn.Sequential(paddle_nn.Embedding(5, 3), paddle_nn.PReLU(1, 0.5))
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False), nn.PReLU())
    model[1].weight = model[0].weight
    load_paddle(model, save_to_buffer(reference.state_dict()), match="order")
    assert torch.equal(model[1].weight, from_paddle(reference[0].weight))
    assert model[2].weight.item() == 0.5


def test_load_paddle_by_order_sorted_keys_raise(tmp_path):
    """Sorting puts layer 10 before layer 2, and their shapes are equal."""
    pytest.importorskip("safetensors")
    reference = paddle_nn.Sequential(*(paddle_nn.Linear(2, 2) for _ in range(11)))
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(11)))
    paddle.save(reference.state_dict(), str(tmp_path / "model"), safetensors=True)
    assert_load_fails(model, tmp_path / "model", "is a safetensors file", match="order")
    assert_load_fails(model, read_paddle(tmp_path / "model"), "alphabetical order", match="order")
