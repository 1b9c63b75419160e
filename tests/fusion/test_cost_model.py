"""The cost model's decisions for a GPU, observed in CPU traces that are never executed."""

import json
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.models.networks import NETWORKS, Network
from benchmarks.tuning import convolutions, layouts
from torch_paddle_ops.fusion.graph_cache import CacheEntry, GraphCache
from torch_paddle_ops.graph.layout import convolution_costs, cost_model
from torch_paddle_ops.graph.layout.conversion import LayoutConverter
from torch_paddle_ops.graph.layout.implementations import Folding, Kernel
from torch_paddle_ops.graph.layout.layers import describe_convolution
from torch_paddle_ops.graph.nodes import get_op_name


def count_copies(model, shape, layout=torch.contiguous_format):
    """Returns the activation and weight copy counts, as if the CPU had tensor cores."""
    counts, insert_copies = Counter(), LayoutConverter.insert_copies

    def insert_and_count_copies(converter):
        insert_copies(converter)
        copies = {copy for each in converter.replacements.values() for copy in each.values()}
        counts.update(
            "parameters" in copy.args[0].name for copy in copies if get_op_name(copy) != "to"
        )

    x = torch.empty(shape, memory_format=layout)  # its pages are never accessed
    with (
        mock.patch.object(cost_model, "supports_channels_last", lambda *_: True),
        mock.patch.object(LayoutConverter, "insert_copies", insert_and_count_copies),
        torch.autocast("cpu"),
    ):
        entry = GraphCache(False, False, False).capture(
            model.to(memory_format=layout), (x,), {}, False
        )
    assert isinstance(entry, CacheEntry), entry
    return counts[False], counts[True]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("compact", (2, 18)),
        ("iresnet34", (2, 37)),
        ("mobilefacenet", (1, 33)),
        ("monai-unet", (3, 23)),  # two convolutions cast its input
        ("monai-dynunet", (2, 23)),
        ("conv-tasnet", (3, 26)),
        ("resnet50", (1, 53)),
        ("cgnet", (4, 30)),
    ],
)
def test_contiguous_network_has_few_copies(name, expected):
    assert count_copies(NETWORKS[name].build(), NETWORKS[name].gpu_input) == expected


def make_conv_stack(*extra_layers, **options):
    layers = (nn.Conv2d(64, 64, 3, padding=1, **options) for _ in range(8))
    return nn.Sequential(
        *(module for layer in layers for module in (layer, nn.ReLU(), *extra_layers))
    )


LARGE_SHAPE = 128, 64, 56, 56
DILATED_DEPTHWISE = {"groups": 64, "dilation": 2, "bias": False}
NARROW_GROUPS = {"groups": 32, "bias": False}


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (make_conv_stack(), LARGE_SHAPE, (2, 8)),
        (make_conv_stack(groups=64, bias=False), LARGE_SHAPE, (2, 0)),
        (make_conv_stack(groups=64), LARGE_SHAPE, (2, 0)),
        # cuDNN would round before the bias.
        (
            nn.Sequential(*(nn.Conv2d(64, 64, 3, 3, groups=64) for _ in range(2))),
            LARGE_SHAPE,
            (0, 0),
        ),
        (make_conv_stack(), (2, 64, 56, 56), (0, 0)),
        (make_conv_stack(groups=4), LARGE_SHAPE, (2, 8)),
        (make_conv_stack(groups=32), LARGE_SHAPE, (0, 0)),
        (make_conv_stack(dilation=2), LARGE_SHAPE, (2, 8)),
        (make_conv_stack(**DILATED_DEPTHWISE), LARGE_SHAPE, (2, 0)),
        (
            make_conv_stack(nn.Conv2d(64, 64, (1, 9), groups=64, bias=False)),
            (64, 64, 56, 99),
            (0, 0),
        ),
        (make_conv_stack(nn.Dropout()), LARGE_SHAPE, (0, 0)),
        (nn.Sequential(*(nn.Conv2d(67, 67, 3) for _ in range(8))), (64, 67, 56, 56), (0, 0)),
    ],
)
def test_region_uses_channels_last_if_savings_exceed_cost(model, shape, expected):
    assert count_copies(model, shape) == expected


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (make_conv_stack(), LARGE_SHAPE, (0, 0)),
        (make_conv_stack(**DILATED_DEPTHWISE), LARGE_SHAPE, (0, 0)),
        (make_conv_stack(**NARROW_GROUPS), LARGE_SHAPE, (2, 8)),
        (make_conv_stack(**NARROW_GROUPS), (1, 64, 56, 56), (0, 0)),
    ],
)
def test_channels_last_model_uses_contiguous_only_for_slow_layers(model, shape, expected):
    assert count_copies(model, shape, torch.channels_last) == expected


def test_layout_benchmark_covers_every_savings_estimate():
    def estimate_savings(layer):
        args = [torch.empty(a, device="meta") if type(a) is torch.Size else a for a in layer.args]
        return convolution_costs.estimate_savings(
            describe_convolution(layer.function, args, {}, layer.function(*args))
        )

    assert set(map(estimate_savings, layouts.SAMPLES)) == {18, 5, 2, -1, -2, -10, -45, None}


def describe_layer(layer, shape, dtype=torch.bfloat16, grad_enabled=True):
    x, weight = torch.empty(shape, device="meta"), layer.to("meta").weight
    function = getattr(torch, f"conv{x.dim() - 2}d")
    arguments = x, weight, None, layer.stride, layer.padding, layer.dilation, layer.groups
    return describe_convolution(function, arguments, {}, layer(x).to(dtype), grad_enabled)


@pytest.mark.parametrize(
    ("layer", "shape", "training", "inference"),
    [
        (nn.Conv2d(64, 64, 3, groups=64), LARGE_SHAPE, Kernel.DEPTHWISE, Kernel.DEPTHWISE),
        (nn.Conv2d(64, 64, 9, groups=64), LARGE_SHAPE, None, None),
        (nn.Conv2d(64, 64, 2, groups=64, padding="same"), LARGE_SHAPE, None, None),
        (nn.Conv2d(64, 64, 3, padding=1), LARGE_SHAPE, None, None),
        (nn.Conv2d(256, 64, 1, groups=4), (256, 256, 28, 28), Folding(merges_groups=True), None),
        (nn.Conv3d(2, 2, 3, padding=1), (8, 2, 128, 128, 128), Folding(32, 32), Kernel.DIRECT),
        (nn.Conv3d(2, 2, 3, padding=1), (1, 2, 8, 8, 32), None, None),
        (nn.Conv2d(12, 12, 3, padding=16, dilation=16), (8, 12, 128, 256), None, Kernel.DIRECT),
        (nn.Conv1d(512, 128, 1), (8, 512, 4001), Folding(), Folding()),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_implementation_depends_on_layer_and_mode(layer, shape, training, inference):
    layers = (describe_layer(layer, shape, grad_enabled=flag) for flag in (True, False))
    choices = [convolution_costs.choose_implementation(each, False) for each in layers]
    assert [choice.implementation for choice in choices] == [training, inference]


def test_half_precision_weight_is_not_folded():
    layer = describe_layer(nn.Conv3d(8, 8, 3, padding=1), (8, 8, 64, 64, 64))
    choose = convolution_costs.choose_implementation
    assert choose(layer, False).implementation is not None
    assert choose(layer._replace(weight_dtype=torch.bfloat16), False).implementation is None


@pytest.mark.parametrize(
    ("device", "capability", "channel_count", "allow_tf32", "dtypes"),
    [
        ("cuda", (9, 0), 16, True, [torch.float16, torch.bfloat16, torch.float32]),
        ("cuda", (9, 0), 16, False, [torch.float16, torch.bfloat16]),
        ("cuda", (9, 0), 4, True, [torch.float16, torch.bfloat16]),
        ("cuda", (7, 5), 16, True, [torch.float16]),
        ("cuda", (6, 1), 16, True, []),
        ("cpu", (9, 0), 16, True, []),
    ],
)
def test_channels_last_requires_tensor_cores(device, capability, channel_count, allow_tf32, dtypes):
    def is_supported(dtype):
        layer = describe_layer(nn.Conv2d(channel_count, 16, 3), (1, channel_count, 8, 8), dtype)
        choice = convolution_costs.Choice(layer)
        return cost_model.supports_channels_last(torch.device(device), choice)

    floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        mock.patch("torch.backends.cudnn.is_available", return_value=True),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32),
    ):
        assert [*filter(is_supported, floats)] == dtypes


def test_convolution_benchmark_steps_give_equal_gradients():
    _, steps = convolutions.make_steps(convolutions.Sample((2, 4, 6, 16), 4, 3), "cpu")
    expected = steps.pop("contiguous")()
    assert len(steps) > 2
    for step in steps.values():
        assert_close(step(), expected, rtol=0.02, atol=0.2)


def test_layout_benchmark_times_network_and_layers(tmp_path, capsys):
    def build_model():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))

    command = ["", "tiny", "--device", "cpu", "--dtype", "float32", "--out", str(tmp_path)]
    tiny = Network(build_model, (), (2, 3, 8, 8))
    with mock.patch.dict(NETWORKS, tiny=tiny), mock.patch("sys.argv", command):
        layouts.main()
    network_row, *layers = json.loads((tmp_path / "layouts-cpu-float32.json").read_text())["rows"]
    assert [len(region["convolutions"]) for region in network_row["regions"]] == [2]
    assert [len(layer["passes"]) for layer in layers] == [4, 4, 4]
    assert [layer["expected"] for layer in layers] == [0, 0, 0]  # the CPU keeps the model's format
    assert "the rule chooses contiguous" in capsys.readouterr().out
    assert (
        layouts.format_result(network_row | {"seconds": {"contiguous": 2, "channels_last": 1}})[:5]
        == "WRONG"
    )
