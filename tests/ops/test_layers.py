"""The layers, convert, revert, serialization, autocast and the meta device."""

import contextlib
import copy
import importlib
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.torch_version import TorchVersion

import torch_paddle_ops
from tests.support.reference import assert_kernels_called, ops
from tests.support.samples import SAMPLES, AllLayersModel, each_sample, run_model
from torch_paddle_ops import convert, functional, fuse, nn, revert


def make_network():
    shared = torch.nn.PReLU(4, 0.1)
    return torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 1), shared, torch.nn.Conv2d(4, 4, 1), shared, torch.nn.PReLU()
    )


def test_convert_preserves_identity_sharing_hooks_and_flags(device):
    model, x = make_network().to(device), torch.randn(2, 3, 5, 5, device=device)
    calls = []
    model[1].register_forward_hook(lambda module, *_: calls.append(module))
    model[4].eval()
    expected, parameters, keys = (
        run_model(model, x),
        list(model.parameters()),
        list(model.state_dict()),
    )
    assert convert(model) is model
    with assert_kernels_called("prelu_forward", "prelu_backward"):
        assert_close(run_model(model, x), expected)
    assert model[1] is model[3]
    assert type(model[1]) is type(model[4]) is nn.PReLU
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (list(model.state_dict()), model[4].training, calls) == (keys, False, [model[1]] * 4)


def test_convert_accepts_root_layer_and_skips_subclasses():
    class UserPReLU(torch.nn.PReLU):
        pass

    assert type(convert(torch.nn.PReLU())) is nn.PReLU
    assert type(convert(torch.nn.Sequential(UserPReLU()))[0]) is UserPReLU
    with pytest.raises(TypeError, match="convert: model is a dict"):
        convert({})


@pytest.mark.parametrize("removed_first", [True, False])
def test_convert_with_wrapped_forward_calls_kernel(removed_first):
    """accelerate's hooks store the bound method, and restore it as an instance attribute."""
    layer, x = torch.nn.PReLU(), torch.tensor([-2.0])
    layer._old_forward = layer.forward
    layer.forward = layer._old_forward if removed_first else lambda x: layer._old_forward(x)
    with assert_kernels_called("prelu_forward"):
        assert convert(layer)(x).item() == -0.5
    assert ("forward" in vars(layer)) != removed_first


def test_convert_with_parametrized_and_pruned_layers_calls_kernels(device):
    model, x = make_network().to(device), torch.randn(2, 3, 5, 5, device=device)
    parametrize.register_parametrization(model[4], "weight", torch.nn.Softplus())
    earlier_copy = copy.deepcopy(model[4])
    prune.l1_unstructured(model[1], "weight", 2)
    expected = run_model(model, x)
    with assert_kernels_called() as recorder:
        assert_close(run_model(convert(model), x), expected)
    assert recorder.names.count("paddle_ops::prelu_forward") == 3
    assert not isinstance(earlier_copy, nn.PReLU)
    assert type(parametrize.remove_parametrizations(model[4], "weight")) is nn.PReLU


def test_revert_restores_original_model(device):
    model, x = make_network().to(device), torch.randn(2, 3, 5, 5, device=device)
    parametrize.register_parametrization(model[4], "weight", torch.nn.Softplus())
    expected, text, parameters = model(x), repr(model), list(model.parameters())
    attributes = [set(vars(layer)) for layer in model.modules()]
    fuse(convert(model))(x)
    assert revert(model) is model
    with assert_kernels_called() as recorder:
        assert torch.equal(model(x), expected)
    assert not any(name.startswith("paddle_ops::") for name in recorder.names)
    assert (repr(model), [set(vars(layer)) for layer in model.modules()]) == (text, attributes)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_reverted_model_matches_original_in_flop_count_and_quantization():
    thop, quantization = pytest.importorskip("thop"), pytest.importorskip("torch.ao.quantization")
    eager, x = quantization.QuantWrapper(make_network()[:3]).eval(), torch.randn(2, 3, 5, 5)
    results = []
    for model in eager, revert(fuse(convert(copy.deepcopy(eager)))):
        counts = thop.profile(copy.deepcopy(model), (x,), verbose=False)
        model.qconfig = quantization.default_qconfig
        quantization.prepare(model, inplace=True)(x)
        quantization.convert(model, inplace=True)
        assert type(model.module[1]) is torch.ao.nn.quantized.PReLU
        results.append((counts, model(x)))
    assert_close(*results, rtol=0, atol=0)


def test_reverted_model_loads_without_package(tmp_path):
    model, x = fuse(convert(make_network())), torch.randn(2, 3, 5, 5)
    expected = model(x)
    torch.save((revert(model), x, expected), tmp_path / "model.pt")
    script = """
import sys, torch
sys.modules["torch_paddle_ops"] = None
model, x, expected = torch.load("model.pt", weights_only=False)
torch.testing.assert_close(model(x), expected)
"""
    subprocess.check_call([sys.executable, "-c", script], cwd=tmp_path)


@pytest.mark.parametrize(
    ("size", "options", "reason"),
    [
        ((2, 3), {}, r"slopes of shape \[2, 3\]"),
        (3, {"data_format": "NHWC"}, "channels on the last axis"),
        (3, {"inplace": True}, "overwrites its input"),
    ],
)
def test_revert_with_unsupported_layer_raises_without_mutation(size, options, reason):
    model = fuse(torch.nn.Sequential(nn.PReLU(), nn.PReLU(size, **options)))
    with pytest.raises(ValueError, match=f"'1' .*{reason}"):
        revert(model)
    assert type(model[0]) is nn.PReLU
    assert len(model.fusion_report) == 2


def test_revert_converts_only_torch_compatible_prelus():
    class UserPReLU(nn.PReLU):
        pass

    norm_layer = nn.NormPReLU(torch.nn.BatchNorm1d(3), nn.PReLU(3))
    layers = (
        nn.PReLU(data_format="NHWC"),
        nn.PReLU((3,), data_format="NLC"),
        norm_layer,
        UserPReLU(),
    )
    model, x = torch.nn.Sequential(*layers, nn.ReduceSum(0, True)), torch.randn(4, 3)
    expected = model(x)
    assert_close(revert(model)(x), expected)
    torch_class = torch.nn.PReLU
    assert [type(layer) for layer in model] == [
        torch_class,
        torch_class,
        nn.NormPReLU,
        UserPReLU,
        nn.ReduceSum,
    ]
    assert (type(norm_layer.activation), model[1].num_parameters) == (torch_class, 3)


def test_prelu_state_dict_is_interchangeable_with_torch():
    custom_layer, torch_layer = nn.PReLU(3, 0.1), torch.nn.PReLU(3, 0.7)
    custom_layer.load_state_dict(torch_layer.state_dict())
    assert_close(custom_layer.weight, torch_layer.weight)
    torch_layer.load_state_dict(nn.PReLU(3, -1.0).state_dict())
    assert torch_layer.weight.tolist() == [-1] * 3


@pytest.mark.parametrize(
    ("size", "stored_shape"),
    [(3, [3]), (3, [1, 3, 1, 1]), (3, [1, 1, 1, 3]), (1, []), ((2, 3), [1, 2, 3])],
)
def test_prelu_loads_paddle_key_and_shapes(size, stored_shape):
    model, values = torch.nn.Sequential(nn.PReLU(size)), torch.randn(stored_shape)
    checkpoint = {"0._weight": values}
    model.load_state_dict(checkpoint)
    assert torch.equal(model[0].weight.flatten(), values.flatten())
    assert list(checkpoint) == ["0._weight"]


@pytest.mark.parametrize("key", ["_weight", "weight"])
def test_prelu_loads_uint16_as_bfloat16(key):
    layer, bits = nn.PReLU(2), np.array([16000, 49024], "uint16").reshape(1, 2, 1, 1)
    layer.load_state_dict({key: bits if key == "_weight" else torch.from_numpy(bits)})
    assert layer.weight.tolist() == [0.25, -1]


def test_prelu_with_mismatched_checkpoint_shape_raises():
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.PReLU((2, 3)).load_state_dict({"_weight": torch.ones(3, 2)})


def test_layers_after_deepcopy_or_pickle_are_equal(device):
    model, x = AllLayersModel().to(device), torch.randn(2, 3, 6, 6, device=device)
    file = io.BytesIO()
    torch.save(model, file)
    for restored in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert repr(restored) == repr(model)
        assert torch.equal(restored(x), model(x))


def test_lerp_and_pow_layers_match_torch(device):
    x, y = torch.rand(2, 3, 4, device=device) + 0.5, torch.randn(2, 3, 4, device=device)
    for learnable in True, False:
        for data_format, size, shape in ("NCL", 3, [3, 1]), ("NLC", 4, [4]), ("NCL", 1, []):
            mix, power = (
                layer_class(size, 0.3, device, learnable=learnable, data_format=data_format)
                for layer_class in (nn.Lerp, nn.Pow)
            )
            values = torch.linspace(0.3, 2, size, device=device)
            if size > 1:
                mix.weight.data, power.weight.data = values, values
            assert_close(mix(x, y), x.lerp(y, values.view(shape)))
            assert_close(power(x), x ** values.view(shape))
            assert len(list(mix.parameters())) == len(list(power.parameters())) == learnable
    assert nn.Pow(init=3.0, device=device)(x.bfloat16()).dtype == torch.bfloat16
    assert nn.Pow(init=39, learnable=False)(torch.tensor(3, device=device)).item() == 3**39


def test_layers_built_on_meta_device_initialize(device):
    with torch.device("meta"):
        model = AllLayersModel()
        assert model(torch.empty(2, 3, 6, 6)).shape == (2, 4)
    model.to_empty(device=device)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert model.mix.weight.tolist() == pytest.approx([0.3] * 4)
    assert model(torch.randn(2, 3, 6, 6, device=device)).isfinite().all()


@each_sample
@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_op_under_autocast_returns_torch_dtype(half_dtype, sample, device):
    if sample is SAMPLES["pow root"]:
        sample = sample._replace(reference_function=lambda x: x**0.5)
    if sample.kernel == "norm":  # norms keep x's dtype, so the reference must run without autocast
        sample = sample._replace(
            reference_function=torch.autocast(device, enabled=False)(sample.reference_function)
        )
    for dtype in half_dtype, torch.float32, torch.float64:
        inputs = sample.make_inputs(device, dtype)
        with torch.autocast(device, half_dtype):
            out, expected = sample.custom_op(*inputs), sample.reference_function(*inputs)
            with torch.autograd.forward_ad.dual_level():
                assert sample.custom_op(*inputs).dtype == expected.dtype
        assert_close(out, expected, rtol=0.02, atol=0.02)
        assert [grad.dtype for grad in torch.autograd.grad(out.sum(), inputs)] == [dtype] * len(
            inputs
        )


def test_prelu_under_autocast_keeps_float32_slope(device):
    x, alpha = (
        torch.tensor([-500.0], device=device),
        torch.tensor([0.2501], device=device, requires_grad=True),
    )
    with torch.autocast(device, torch.float16):
        out = ops.prelu(x, alpha)
    assert out.item() == (x * alpha).half().item() != (x * alpha.half()).half().item()
    assert torch.autograd.grad(out, alpha, torch.full_like(out, 300))[0].item() == -150000


@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_converted_model_with_grad_scaler_matches_loss_curve(half_dtype, device):
    original, x = make_network().to(device), torch.randn(8, 3, 5, 5, device=device)
    loss_curves = []
    for model in convert(copy.deepcopy(original)), original:
        optimizer, scaler, losses = (
            torch.optim.Adam(model.parameters(), 0.01),
            torch.amp.GradScaler(device, 256.0),
            [],
        )
        for _ in range(30):
            optimizer.zero_grad()
            with torch.autocast(device, half_dtype):
                loss = (model(x).float() - 1).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), losses.append(loss.item())
        loss_curves.append(losses)
    assert loss_curves[0] == pytest.approx(loss_curves[1], rel=0.03)
    assert loss_curves[0][-1] < 0.9 * loss_curves[0][0]


@pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="importing MONAI needs it")
def test_converted_monai_unet_matches_original(device):
    nets = pytest.importorskip("monai.networks.nets")
    model = nets.UNet(2, 1, 2, (4, 8, 16), (2, 2), num_res_units=2).to(device).double()
    x = torch.randn(2, 1, 16, 16, device=device).double()
    expected = run_model(model, x)
    with assert_kernels_called("prelu_forward", "prelu_backward") as recorder:
        assert_close(run_model(convert(model), x), expected)
    assert "aten::_prelu_kernel" not in recorder.names


def test_functions_and_layers_accept_numpy_scalars(device):
    x = torch.tensor([2, 3], device=device)
    assert (
        functional.pow(x, np.int64(2)).tolist()
        == nn.Pow(init=np.int64(2), learnable=False)(x).tolist()
        == [4, 9]
    )
    assert functional.lerp(x * 1.0, x * 3.0, np.float32(0.5)).tolist() == [4, 6]
    assert functional.sum(x, np.int64(0)).item() == 5
    assert nn.Lerp(np.int64(3)).weight.shape == nn.PReLU(np.int64(3)).weight.shape == (3,)


def test_lerp_layer_takes_channels_from_broadcast_shape(device):
    layer, y = nn.Lerp(3, device=device), torch.randn(2, 3, 3, 3, device=device)
    layer.weight.data = torch.tensor([0.1, 0.5, 0.9], device=device)
    for x in y[0, 0], y[:, :1]:
        assert_close(layer(x, y), x.lerp(y, layer.weight.view(3, 1, 1)))


@pytest.mark.parametrize(
    "version", ["2.10.0a0+git1a2b3c4", "2.10.0.dev20251101+cpu", "3.0.0", "2.9.1"]
)
def test_import_with_old_torch_raises(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    version_error = pytest.raises(ImportError, match=r"needs torch 2\.10 or newer, not 2\.9\.1")
    with version_error if version == "2.9.1" else contextlib.nullcontext():
        assert importlib.reload(torch_paddle_ops).nn is nn
