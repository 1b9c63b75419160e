"""Forwards that call the helpers of torch and of model libraries are captured, and match eager."""

import builtins
import inspect
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.nn.utils.parametrizations import spectral_norm
from torch.testing import assert_close

from tests.support.fused import (
    CustomForwardModel,
    assert_same_step,
    make_fused_and_eager_models,
    make_images,
    profile_kernels,
)
from tests.support.replay import make_input, make_models, run_step, warm_up


def is_captured(models):
    return assert_same_step(*models, make_images(), second_order=False).bias_count == 1


def test_compiler_query_has_its_eager_value(monkeypatch):
    model = CustomForwardModel(lambda m, x: m.act(m.conv(x)) + torch.compiler.is_compiling())
    models = make_fused_and_eager_models(model)
    assert is_captured(models)
    monkeypatch.setattr(torch.compiler.is_compiling, "__code__", (lambda: True).__code__)
    assert not is_captured(models)


def import_absolute(m, x):
    import example_settings

    return m.act(m.conv(x)) * example_settings.gain


def import_from(m, x):
    from example_settings import gain

    return m.act(m.conv(x)) * gain


def import_relative(m, x):
    from .example_settings import gain

    return m.act(m.conv(x)) * gain


def load_settings(monkeypatch, gain):
    module = ModuleType("example_settings")
    module.gain = gain
    for name in module.__name__, f"{__package__}.{module.__name__}":
        monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.mark.parametrize("forward", [import_absolute, import_from, import_relative])
def test_import_of_loaded_module_follows_its_changes(forward, monkeypatch):
    models = make_fused_and_eager_models(CustomForwardModel(forward))
    settings = load_settings(monkeypatch, 2)
    assert is_captured(models)
    settings.gain = 3
    assert is_captured(models)
    load_settings(monkeypatch, 4)
    assert is_captured(models)
    original = builtins.__import__
    monkeypatch.setattr(
        builtins,
        "__import__",
        lambda name, *a, **k: settings if name == settings.__name__ else original(name, *a, **k),
    )
    assert not is_captured(models)


def test_import_of_new_module_runs_in_calling_thread(monkeypatch, tmp_path):
    source = "import threading\ngain, thread = 2, threading.current_thread().name"
    (tmp_path / "example_settings.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    load_settings(monkeypatch, 0)  # so that the entry is removed afterwards
    del sys.modules["example_settings"]
    models = make_fused_and_eager_models(CustomForwardModel(import_absolute))
    assert [is_captured(models), is_captured(models)] == [False, True]
    assert sys.modules["example_settings"].thread == "MainThread"


def test_import_of_initializing_module_is_not_captured(monkeypatch):
    settings = load_settings(monkeypatch, 2)
    settings.__spec__ = ModuleSpec(settings.__name__, None)
    settings.__spec__._initializing = True
    assert not is_captured(make_fused_and_eager_models(CustomForwardModel(import_absolute)))


def test_transformers_resnet_is_one_graph():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], embedding_size=4)
    fused, eager = make_fused_and_eager_models(transformers.ResNetModel(config).double())
    x = make_images(size=16)
    with profile_kernels() as kernel_calls:
        actual = fused(x, output_hidden_states=True)
    expected = eager(x, output_hidden_states=True)
    assert (type(actual), [*actual]) == (type(expected), [*expected])
    assert_close((dict(actual), vars(actual)), (dict(expected), vars(expected)))
    assert (fused.fusion_report.captures, kernel_calls.norm_count) == (1, 5)


def test_signature_follows_wrapped_function_set_after_capture():
    def function(first):
        pass

    def forward(m, x):
        return m.act(m.conv(x)) * len(inspect.signature(function).parameters.keys())

    models = make_fused_and_eager_models(CustomForwardModel(forward))
    assert is_captured(models)
    function.__wrapped__ = lambda first, second: None
    assert not is_captured(models)


def run_with_conditional_cleanup(m, x):
    needs_cleanup = m.needs_cleanup
    try:
        return m.act(m.conv(x))
    finally:
        if needs_cleanup:
            m.other(x)


def run_with_cleanup_after_condition(m, x):
    needs_cleanup = m.needs_cleanup
    try:
        return m.act(m.conv(x))
    finally:
        if needs_cleanup:
            pass
        m.other(x)


def run_with_cleanup_only_after_error(m, x):
    needs_cleanup = True
    try:
        x = m.act(m.conv(x))
        needs_cleanup = m.needs_cleanup
        return x
    finally:
        if needs_cleanup:
            m.other(x)


@pytest.mark.parametrize(
    "forward",
    [
        run_with_conditional_cleanup,
        run_with_cleanup_after_condition,
        run_with_cleanup_only_after_error,
    ],
)
def test_finally_is_captured_only_if_it_does_nothing_after_an_error(forward):
    models = make_fused_and_eager_models(CustomForwardModel(forward, needs_cleanup=False))
    assert is_captured(models) == (forward is run_with_conditional_cleanup)
    for model in models:
        model.needs_cleanup = True
    assert not is_captured(models)


def make_discriminator():
    first, second = (
        spectral_norm(nn.Conv2d(3, 3, 1)),
        spectral_norm(nn.ConvTranspose2d(3, 3, 1), n_power_iterations=2),
    )
    return nn.Sequential(first, nn.PReLU(3), second, nn.BatchNorm2d(3), nn.LeakyReLU(0.2))


def test_spectral_norm_is_captured_and_updates_its_vectors(device):
    fused, eager = make_fused_and_eager_models(make_discriminator().double().to(device))
    buffers = [*fused.buffers()]
    for is_training in True, True, False:
        fused.train(is_training), eager.train(is_training)
        update = torch.randn_like(fused[0].parametrizations.weight.original)
        for model in fused, eager:  # or the power iteration would have converged
            model[0].parametrizations.weight.original.data += update
        assert assert_same_step(fused, eager, make_images(device)).bias_count == 2
    assert fused.fusion_report.captures == 2
    assert [*map(id, fused.buffers())] == [*map(id, buffers)]


def test_spectral_norm_calls_buffer_hook_added_after_capture():
    fused, _ = make_fused_and_eager_models(make_discriminator().double())
    fused(make_images())
    names = []
    with register_module_buffer_registration_hook(lambda _, name, tensor: names.append(name)):
        fused(make_images())
    assert names == ["_u", "_v"] * 3


@pytest.mark.usefixtures("exact_convolutions")
def test_replayed_spectral_norm_matches_eager(device, replay_device):
    models = make_models(device, make_discriminator)
    warm_up(*models, device=device)
    launch_count, results = replay_device.launch_count, []
    for model in models:
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter)
        out = run_step(model, x := make_input(device))
        (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        grad.square().sum().backward()
        results.append((out, x.grad, [p.grad for p in model.parameters()], model.state_dict()))
    assert_close(*results)
    assert replay_device.launch_count - launch_count == 4
