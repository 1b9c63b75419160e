"""Third-party tools give the same results for fused and eager models."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.fused import (
    make_fused_and_eager_models,
    make_prelu,
    profile_kernels,
    randomize_state,
)


def make_network():
    return nn.Sequential(
        *(
            nn.Conv2d(3, 4, 3),
            make_prelu(4),
            nn.Conv2d(4, 4, 1),
            randomize_state(nn.BatchNorm2d(4)),
        ),
        *(make_prelu(4), nn.Flatten(), nn.Linear(64, 8), make_prelu(1), nn.Linear(8, 2)),
    )


X = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def assert_fused(model, call=None):
    with profile_kernels() as kernel_calls:
        (call or model)(X)
    assert (kernel_calls.bias_count, kernel_calls.norm_count) == (3, 1)


@pytest.fixture
def models():
    fused, eager = make_fused_and_eager_models(make_network().eval(), inplace=True)
    assert_fused(fused)
    return fused, eager


def test_thop_counts_match_eager(models):
    thop = pytest.importorskip("thop")
    fused, eager = (thop.profile(model, (X,), verbose=False) for model in models)
    assert fused == eager
    assert eager[0] > 1000


@pytest.mark.parametrize("backend", ["pytorch", "aten"])
def test_ptflops_counts_match_eager(backend, models):
    ptflops = pytest.importorskip("ptflops")
    options = {"as_strings": False, "print_per_layer_stat": False, "backend": backend}
    fused, eager = (ptflops.get_model_complexity_info(m, (3, 6, 6), **options) for m in models)
    assert fused == eager
    assert eager[0] > 1000


@pytest.mark.parametrize("method", ["LRP", "DeepLift", "IntegratedGradients", "LayerGradCam"])
def test_captum_attributions_match_eager(method, models):
    attr = pytest.importorskip("captum.attr")
    from captum.attr._utils.lrp_rules import EpsilonRule

    results = []
    for model in models:
        for k in 1, 4, 5, 7:  # LRP has no built-in rule for these layers
            model[k].rule = EpsilonRule()
        explainer = getattr(attr, method)(model, *[model[2]] * method.startswith("Layer"))
        results.append(explainer.attribute(X.clone().requires_grad_(), target=1))
    assert_close(*results, rtol=1e-3, atol=1e-5)
    assert results[0].any()


def test_initialization_by_type_or_class_name_matches_eager(models):
    def initialize_layer(layer):
        if type(layer) is nn.Linear or type(layer).__name__ in ("Conv2d", "BatchNorm2d", "PReLU"):
            nn.init.constant_(layer.weight, 0.1)

    assert_close(*(model.apply(initialize_layer)(X) for model in models))
    assert all(p.eq(0.1).all() for name, p in models[0].named_parameters() if "weight" in name)


def test_accelerate_offloading_matches_eager(models):
    accelerate = pytest.importorskip("accelerate")
    fused, eager = models
    accelerate.cpu_offload(fused, "cpu")
    assert fused[0].weight.is_meta
    for _ in range(3):
        assert_close(fused(X), eager(X))
    accelerate.hooks.remove_hook_from_submodules(fused)
    assert_close(fused(X), eager(X))
    assert_fused(fused)


def test_accelerate_training_matches_eager(models):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    results = []
    for model in models:
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        with profile_kernels() as kernel_calls:
            for _ in range(3):
                optimizer.zero_grad()
                accelerator.backward(model(X).square().mean())
                optimizer.step()
        assert kernel_calls.prelu_count + kernel_calls.norm_count == (0 if results else 9)
        results.append(model.state_dict())
    assert_close(*results, rtol=0.01, atol=2e-3)


def test_lightning_training_matches_eager(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = make_network()

        def forward(self, x):
            return self.network(x)

        def training_step(self, batch, _):
            self.log("loss", loss := self(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    results = []
    for task in make_fused_and_eager_models(Task(), inplace=True):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=2, logger=False, default_root_dir=tmp_path
        )
        with profile_kernels() as kernel_calls:
            trainer.fit(task, torch.utils.data.DataLoader(X, 2))
        assert kernel_calls.bias_count == (0 if results else 4 * 3)
        restored = Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, "cpu")
        results.append(restored.state_dict())
    assert_close(*results)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_matches_eager(dynamo, models, tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    operators, path = [], str(tmp_path / "model.onnx")
    for model in models:
        torch.onnx.export(model, (X,), path, dynamo=dynamo, input_names=["x"], verbose=False)
        operators.append([node.op_type for node in onnx.load(path).graph.node])
        (out,) = onnxruntime.InferenceSession(path).run(None, {"x": X.numpy()})
        assert_close(torch.from_numpy(out), models[1](X))
    assert operators[0] == operators[1]
    assert_fused(models[0])


@pytest.mark.parametrize("inplace", [False, True])
def test_dynamic_quantization_matches_eager(inplace, models):
    quantization = pytest.importorskip("torch.ao.quantization")
    exact = models[1](X)
    fused, eager = (quantization.quantize_dynamic(m, {nn.Linear}, inplace=inplace) for m in models)
    assert [type(layer) for layer in fused] == [type(layer) for layer in eager]
    assert type(fused[6]) is not nn.Linear
    assert_close(fused(X), eager(X), rtol=0, atol=1e-4)
    assert not torch.equal(fused(X), exact)


def test_inplace_static_quantization_matches_eager():
    quantization = pytest.importorskip("torch.ao.quantization")
    results = []
    for model in make_fused_and_eager_models(
        nn.Sequential(quantization.QuantWrapper(make_network())).eval()
    ):
        model(X)
        model.qconfig = quantization.default_qconfig
        quantization.prepare(model, inplace=True)(X)
        results.append(quantization.convert(model, inplace=True)(X))
    assert_close(*results, rtol=0, atol=0.02)


def test_pt2e_quantization_matches_eager(models):
    pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    results = []
    for model in models:
        config = x86.get_default_x86_inductor_quantization_config()
        graph = torch.export.export(model, (X,), strict=True).module()
        graph = pt2e.prepare_pt2e(graph, x86.X86InductorQuantizer().set_global(config))
        graph(X)
        graph = pt2e.convert_pt2e(graph)
        results.append((graph.code.count("dequantize_per_channel.default"), graph(X)))
    assert_close(*results, rtol=0, atol=0)
    assert results[0][0] == 4


def test_averaged_model_is_independent_copy(models):
    fused, eager = models
    averaged = torch.optim.swa_utils.AveragedModel(fused)
    expected = copy.deepcopy(eager)(X)
    nn.init.zeros_(fused[0].weight)
    assert_close(averaged(X), expected)
