"""A tensor subclass that only carries metadata runs fused, and keeps its class and metadata."""

import copy
import importlib

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.testing import assert_close

from tests.support.fused import (
    CustomForwardModel,
    make_conv_prelu,
    make_fused_and_eager_models,
    make_images,
    make_prelu,
    profile_kernels,
)
from tests.support.replay import make_models
from torch_paddle_ops import compare, convert, functional
from torch_paddle_ops import nn as paddle_nn
from torch_paddle_ops.fusion.replay.policy import WARMUP_CALL_COUNT
from torch_paddle_ops.ops.norm import decomposition


class Tagged(Tensor):
    def describe(self):
        return "tagged"


def import_monai(name):
    if not hasattr(torch.jit, "interface"):
        pytest.skip("importing MONAI needs torch.jit.interface")
    pytest.importorskip("monai")
    return importlib.import_module(f"monai.{name}")


def make_meta_tensor(x, name="scan"):
    return import_monai("data").MetaTensor(x, affine=torch.eye(4) * len(name), meta={"name": name})


def make_meta_batch(x, name="scan"):
    samples = [make_meta_tensor(sample, f"{name} {index}") for index, sample in enumerate(x)]
    return import_monai("data").list_data_collate(samples)


def make_image(x, name=""):
    return x.as_subclass(pytest.importorskip("torchvision.tv_tensors").Image)


CONSTRUCTORS = {
    "default": lambda x, name="": x.as_subclass(Tagged),
    "MetaTensor": make_meta_tensor,
    "batch": make_meta_batch,
    "Image": make_image,
}


def run_step(model, *inputs):
    """Returns the values, and a description of each output's class, metadata and identity."""
    torch.manual_seed(1)
    outputs = model(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    identities = [*map(id, (*inputs, *outputs))]
    description = [
        (type(x), repr(vars(x)), x.stride(), x.requires_grad, identities.index(id(x)))
        for x in (*inputs, *outputs)
    ]
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    loss = sum(out.sin().sum() for out in outputs)
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
    description += map(type, gradients)
    values = *inputs, *outputs, *gradients, *model.buffers()
    return [x if x is None else x.as_subclass(Tensor).clone() for x in values], description


def assert_same_step(fused, eager, make_inputs):
    torch.manual_seed(seed := torch.randint(1000, ()).item())
    inputs = make_inputs()
    with profile_kernels() as kernel_calls:
        actual, actual_description = run_step(fused, *inputs)
    torch.manual_seed(seed)
    expected, expected_description = run_step(eager, *make_inputs())
    assert actual_description == expected_description
    assert_close(actual, expected)
    return kernel_calls


@pytest.fixture
def backward_kernel_only(monkeypatch):
    """The profiler cannot tell, since the decomposition gets its mask from that kernel too."""
    monkeypatch.delattr(decomposition, "compute_gradients")


def make_chain(device="cpu"):
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), make_prelu()).double().to(device)


@pytest.mark.parametrize("kind", CONSTRUCTORS)
@pytest.mark.usefixtures("backward_kernel_only")
def test_chain_on_subclass_of_varying_size_runs_kernel(kind, device):
    models = make_fused_and_eager_models(make_chain(device))
    for size in 6, 7, 8:
        kernel_calls = assert_same_step(
            *models,
            lambda size=size: [CONSTRUCTORS[kind](make_images(device, size)).requires_grad_()],
        )
        assert (kernel_calls.bias_count, kernel_calls.aten_ops) == (1, set())
        assert "paddle_ops::norm_backward" in kernel_calls.names
    assert models[0].fusion_report.captures == 2
    assert assert_same_step(*models, lambda: [make_images(device)]).bias_count == 1


def test_monai_unet_on_loader_batch_is_one_graph(device):
    unet = import_monai("networks.nets").UNet(2, 3, 2, (4, 8), (2,), num_res_units=1)
    models = make_fused_and_eager_models(unet.double().to(device))
    for mode in torch.enable_grad, torch.inference_mode:
        with mode():
            kernel_calls = assert_same_step(*models, lambda: [make_meta_batch(make_images(device))])
        assert (kernel_calls.norm_count, kernel_calls.aten_ops) == (3, set())
    assert models[0].fusion_report.captures == 2


class TwoInputModel(CustomForwardModel):
    def forward(self, x, y):
        return self.act(self.conv(x)), *self.forward_function(self, x, y)


def return_with_history(m, x, y):
    with torch.enable_grad():
        return (m.other(y),)


def mutate_base_tensor(m, x, y):
    base = m.other.bias.clone()
    result = base.add_(y.mean((0, 2, 3)))
    base.mul_(x.mean())
    return base, result


def get_many_results(m, x, y):
    doubled = y * 2
    return (
        *(y + x, x + y, 1 - y, m.other.bias * 2, torch.cat([y, x]), x.new_ones(2), y.mT),
        *(*y.chunk(2, 1), *y.max(1), y.max(2).values, y[:, :1], y[..., None], *y.unbind(1)),
        *(F.pad(y, (1, 1)), F.interpolate(y, scale_factor=2), F.max_pool2d(y, 2), F.hardswish(y)),
        *(torch.ones(y.shape[:1]), torch.ones(1).type_as(y), doubled, doubled.contiguous()),
    )


# Each has a tuple of results, and says whether a batch of MetaTensors is captured.
FORWARDS = {
    "many results": (get_many_results, True),
    "inputs": (lambda m, x, y: (x, y.contiguous(), m.drop(y), y.mul_(2)), True),
    "mutated base tensor": (mutate_base_tensor, True),
    "isinstance of Tensor": (lambda m, x, y: (y * isinstance(y + 1, (Tensor, list)),), True),
    "isinstance": (lambda m, x, y: (y * isinstance(y + 1, m.tensor_class),), False),
    "type": (lambda m, x, y: (y * (type(y + 1) is Tensor),), False),
    "__class__": (lambda m, x, y: (y * ((y + 1).__class__ is Tensor),), False),
    "has_torch_function": (lambda m, x, y: (y * torch.overrides.has_torch_function((y,)),), False),
    "hasattr": (lambda m, x, y: (y * hasattr(y + 1, "meta"),), False),
    "sample": (lambda m, x, y: (y[1], y[:1]), False),
    "iteration": (lambda m, x, y: (*y,), False),
    "unbind": (lambda m, x, y: y.unbind(), False),
    "overridden method": (lambda m, x, y: ((y + 1).clone(),), False),
    "as_subclass": (lambda m, x, y: ((y + 1).as_subclass(Tensor),), False),
    "no dispatch": (lambda m, x, y: (torch.as_tensor(y, dtype=torch.float32),), False),
    "later operand": (lambda m, x, y: torch.broadcast_tensors(x, y), False),
    "out": (lambda m, x, y: (torch.add(x.detach(), 1, out=y),), False),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_forward_on_two_batches_matches_eager(name):
    def make_inputs():
        return make_meta_batch(make_images()), make_meta_batch(make_images(), "mask")

    forward, is_captured = FORWARDS[name]
    model = TwoInputModel(forward, tensor_class=import_monai("data").MetaTensor)
    fused, eager = make_fused_and_eager_models(model)
    kernel_calls = assert_same_step(fused, eager, make_inputs)
    assert (kernel_calls.prelu_count, kernel_calls.bias_count) == (1, is_captured), str(
        fused.fusion_report
    )


@pytest.mark.parametrize("kind", ["default", "MetaTensor", "Image"])
@pytest.mark.parametrize("name", ["many results", "inputs", "mutated base tensor"])
def test_subclass_beside_base_tensor_matches_eager(name, kind):
    models = make_fused_and_eager_models(TwoInputModel(FORWARDS[name][0]))
    kernel_calls = assert_same_step(
        *models, lambda: [make_images(), CONSTRUCTORS[kind](make_images())]
    )
    assert kernel_calls.bias_count == 1, str(models[0].fusion_report)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x, y: (y * hasattr(y, "describe"),),
        lambda m, x, y: (y * (getattr(y, "describe", None) is not None),),
    ],
    ids=["hasattr", "getattr"],
)
def test_query_for_subclass_method_matches_eager(forward):
    models = make_fused_and_eager_models(TwoInputModel(forward))
    assert_same_step(*models, lambda: [make_images(), make_images().as_subclass(Tagged)])


def test_image_copy_keeps_its_class():
    models = make_fused_and_eager_models(TwoInputModel(lambda m, x, y: (y.clone(),)))
    kernel_calls = assert_same_step(*models, lambda: [make_images(), make_image(make_images())])
    assert (kernel_calls.prelu_count, kernel_calls.bias_count) == (1, 0)


def test_gradients_enabled_inside_forward_reach_subclass():
    y = make_images().as_subclass(Tagged).requires_grad_()
    gradients = []
    for model in make_fused_and_eager_models(TwoInputModel(return_with_history)):
        with torch.no_grad(), profile_kernels() as kernel_calls:
            _, out = model(make_images(), y)
        assert kernel_calls.bias_count == (not gradients)
        gradients.append(torch.autograd.grad(out.sin().sum(), y))
    assert_close(*gradients)


def test_metadata_settings_changed_after_capture_match_eager(monkeypatch):
    models = make_fused_and_eager_models(TwoInputModel(lambda m, x, y: (x, x.add_(y), y * x)))
    images = [make_images() for _ in range(2)]
    with torch.no_grad():
        inputs = [make_meta_tensor(images[0]), make_meta_batch(images[1])]
        uniform = [inputs[0], make_meta_tensor(images[1], "mask")]
        assert assert_same_step(*models, lambda: copy.deepcopy(uniform)).bias_count == 1
        assert assert_same_step(*models, lambda: copy.deepcopy(inputs)).bias_count == 0
        copies = iter([copy.deepcopy(uniform) for _ in models])
        monkeypatch.setattr(import_monai("data.meta_obj"), "_TRACK_META", False)
        assert assert_same_step(*models, lambda: next(copies)).bias_count == 1


def double_prelu(cls, function, types, args=(), kwargs=None):
    result = Tensor.__torch_function__.__func__(cls, function, types, args, kwargs)
    return result * 2 if function.__name__ == "prelu" else result


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("__torch_function__", classmethod(double_prelu), "has an unknown __torch_function__"),
        ("__add__", lambda x, other: x - other, "overrides __add__"),
    ],
)
def test_class_that_changes_computation_after_capture_runs_unfused(name, value, reason):
    cls = type("Changing", (Tensor,), {})
    model = CustomForwardModel(lambda m, x: m.pair(x + 1), pair=make_conv_prelu())
    models = make_fused_and_eager_models(model)
    assert assert_same_step(*models, lambda: [make_images().as_subclass(cls)]).bias_count == 1
    setattr(cls, name, value)
    assert assert_same_step(*models, lambda: [make_images().as_subclass(cls)]).prelu_count == 0
    assert f"subclass Changing, which {reason}" in models[0].fusion_report[1].reason


@pytest.mark.parametrize("grad_enabled", [True, False])
@pytest.mark.usefixtures("exact_convolutions")
def test_replay_gives_each_call_its_own_metadata(grad_enabled, device, replay_device):
    models = make_models(device)
    for index in range(WARMUP_CALL_COUNT + 4):
        launch_count = replay_device.launch_count
        results = []
        for model in models:  # without the profiler, under which nothing is recorded
            torch.manual_seed(index)
            x = make_meta_batch(make_images(device), f"step {index}").requires_grad_()
            with torch.set_grad_enabled(grad_enabled):
                results.append(run_step(model, x))
        assert results[0][1] == results[1][1]
        assert_close(results[0][0], results[1][0])
    assert replay_device.launch_count - launch_count == 1 + grad_enabled


class Interpolation(paddle_nn.Lerp):
    def forward(self, x):
        return functional.lerp_(super().forward(x, x.cos()), x, 0.25)


# Each has PyTorch's equivalent, and the kernel that must run.
LAYERS = {
    "convert": (lambda: convert(nn.PReLU(3)), lambda m, x: F.prelu(x, m.weight), "prelu_backward"),
    "NormPReLU": (
        lambda: paddle_nn.NormPReLU(nn.BatchNorm2d(3), make_prelu()),
        lambda m, x: m.activation(m.norm(x)),
        "norm_backward",
    ),
    "Lerp": (Interpolation, lambda m, x: x.lerp(x.cos(), m.weight).lerp_(x, 0.25), "lerp_backward"),
}


@pytest.mark.parametrize("kind", ["default", "batch"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.usefixtures("backward_kernel_only")
def test_layer_on_subclass_runs_kernel(name, kind, device):
    make_layer, reference_forward, kernel = LAYERS[name]
    layer = make_layer().double().to(device)
    reference = copy.deepcopy(layer)
    reference.forward = lambda x: reference_forward(reference, x)
    kernel_calls = assert_same_step(
        layer, reference, lambda: [CONSTRUCTORS[kind](make_images(device)).requires_grad_()]
    )
    assert f"paddle_ops::{kernel}" in kernel_calls.names and not kernel_calls.aten_ops


def test_layer_on_unknown_subclass_calls_its_torch_function():
    cls = type("Changing", (Tensor,), {"__torch_function__": classmethod(double_prelu)})
    layer = make_prelu().double()
    models = convert(copy.deepcopy(layer)), layer
    assert assert_same_step(*models, lambda: [make_images().as_subclass(cls)]).prelu_count == 1


def test_subclass_as_output_gradient_matches_eager():
    x, grad = make_meta_batch(make_images()), make_meta_batch(make_images())
    gradients = []
    for model in make_fused_and_eager_models(make_chain()):
        torch.autograd.backward([model(x)], [grad])
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients)
    assert {type(each) for each in gradients[0]} == {Tensor}


@pytest.mark.usefixtures("backward_kernel_only")
def test_compare_on_subclass_times_backward_kernel():
    x = make_meta_batch(make_images())
    with profile_kernels() as kernel_calls:
        result = compare(make_chain(), x, seconds=0, progress=False)
    assert not result.notes and result["fuse"].gradient_difference < 1e-12
    assert "paddle_ops::norm_backward" in kernel_calls.names
