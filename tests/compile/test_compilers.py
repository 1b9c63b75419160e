"""torch.compile, export, ONNX, fx, TorchScript and opcheck."""

import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torch_paddle_ops
from tests.support import reference
from tests.support.exporting import check_onnx_export, reload_script_module
from tests.support.marks import needs_torchscript
from tests.support.processes import ROOT
from tests.support.reference import assert_kernels_called, ops
from tests.support.samples import (
    SAMPLES,
    AllLayersModel,
    compute_output_and_gradients,
    each_sample,
    run_model,
)
from torch_paddle_ops import functional as F
from torch_paddle_ops import nn


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def make_batch(device, batch=2):
    return torch.randn(batch, 3, 6, 6, device=device)


def test_all_ops_under_inductor_match_eager(device):
    inputs = [t for sample in SAMPLES.values() for t in sample.make_inputs(device, torch.float32)]

    def function(*flat_inputs):
        results, offset = [], 0
        for sample in SAMPLES.values():
            results.append(
                sample.custom_op(*flat_inputs[offset : offset + len(sample.shapes)]).flatten()
            )
            offset += len(sample.shapes)
        return torch.cat(results)

    actual = compute_output_and_gradients(torch.compile(function, fullgraph=True), inputs)
    assert_close(actual, compute_output_and_gradients(function, inputs))


def test_layers_with_dynamic_shapes_compile_once(device):
    model = AllLayersModel().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in 2, 5, 7:
        x = make_batch(device, batch)
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            assert_close(run_model(model, x, compiled), run_model(model, x), rtol=1e-4, atol=1e-4)


def test_compiled_ops_with_changing_scalars_match_reference(device):
    x, y = torch.rand(5, device=device) + 0.5, torch.randn(5, device=device)
    compiled = torch.compile(
        lambda w: ops.lerp(x, y, w) + ops.elementwise_pow(x, w), fullgraph=True, backend="aot_eager"
    )
    for w in 0.1, 0.5, 0.9, 2.0, 3, 4:
        assert_close(compiled(w), x.lerp(y, w) + x**w)


def test_layers_in_reduce_overhead_mode_match_eager(device):
    model = AllLayersModel().to(device)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        x = make_batch(device)
        assert_close(run_model(model, x, compiled), run_model(model, x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_compiled_max_and_min_find_ties(dtype, device):
    """Inductor recomputes such inputs for backward, with different rounding."""

    def function(x, p):
        y = torch.atan2(x, p).pow(p) * 1.7 + x
        axes = ([-1], [0], [1, 2])
        return sum(f(y, a).sum() for f in (ops.reduce_max, ops.reduce_min) for a in axes)

    # Each value occurs four times and increases with x, so that rounding cannot change the ties.
    x = torch.randperm(60).view(3, 4, 5).repeat(2, 1, 2).div(8).add(1).to(device, dtype)
    p = torch.tensor([1.25], device=device, dtype=dtype)
    (actual,) = torch.autograd.grad(
        torch.compile(function, fullgraph=True)(x.requires_grad_(), p), x
    )
    x_float64 = x.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(function(x_float64, p.double()), x_float64)
    assert_close(actual.double(), expected, rtol=8 * torch.finfo(dtype).eps, atol=0)


def test_compiled_max_under_transforms_finds_ties(device):
    x = torch.stack([torch.randperm(10) for _ in range(16)]).to(device, torch.bfloat16) / 7
    expected = (x == x.amax(-1, keepdim=True)).to(x.dtype) * 1.7

    def function(x):
        return ops.reduce_max(x * 1.7 + 1, [-1]).sum()

    assert_close(torch.compile(torch.func.grad(function), fullgraph=True)(x), expected)
    batched = torch.compile(torch.vmap(function), fullgraph=True)(x.requires_grad_())
    assert_close(torch.autograd.grad(batched.sum(), x)[0], expected)


def test_compiled_inplace_op_mutates_and_increments_version(device):
    def update(state, y):
        ops.lerp_(state, y, 0.25)

    state = torch.zeros(4, device=device)
    torch.compile(update, fullgraph=True, backend="aot_eager")(
        state, torch.ones(4, device=device).bfloat16()
    )
    assert state.tolist() == [0.25] * 4
    assert state._version > 0


@each_sample
def test_compiled_jvp_matches_reference(sample, device):
    inputs = tuple(sample.make_inputs(device, requires_grad=False))
    actual = torch.compile(
        lambda: torch.func.jvp(sample.custom_op, inputs, inputs),
        fullgraph=True,
        backend="aot_eager",
    )()
    assert_close(actual, torch.func.jvp(sample.reference_function, inputs, inputs))


@each_sample
def test_compiled_autograd_matches_reference(sample, device):
    inputs = sample.make_inputs(device)
    loss = sample.custom_op(*inputs).sin().sum()
    with torch._dynamo.compiled_autograd._enable(
        torch.compile(backend="aot_eager", fullgraph=True)
    ):
        loss.backward()
    assert_close(
        [t.grad for t in inputs],
        list(torch.autograd.grad(sample.reference_function(*inputs).sin().sum(), inputs)),
    )


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_export_decomposes_to_aten_ops(mode, strict, device):
    model, x = AllLayersModel().to(device), make_batch(device, 5)
    with mode():
        program = torch.export.export(
            model,
            (make_batch(device),),
            dynamic_shapes=({0: torch.export.Dim("n", max=64)},),
            strict=strict,
        )
        decomposed = program.run_decompositions()
        assert not [node for node in decomposed.graph.nodes if "paddle_ops" in str(node.target)]
        assert_close(program.module()(x), model(x))
        assert_close(decomposed.module()(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_uses_standard_prelu(dynamo, tmp_path):
    path = str(tmp_path / "model.onnx")
    assert check_onnx_export(AllLayersModel(), make_batch("cpu"), dynamo, path).count("PRelu") == 3
    eager = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.PReLU(4))
    for model in torch_paddle_ops.fuse(eager, inplace=True), torch_paddle_ops.convert(eager):
        assert [
            op
            for op in check_onnx_export(model, make_batch("cpu"), dynamo, path)
            if op not in ("Reshape", "Unsqueeze")
        ] == ["Conv", "PRelu"]


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_accepts_0d_input(dynamo, tmp_path):
    class Scalars(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.prelu, self.lerp, self.pow = nn.PReLU(), nn.Lerp(), nn.Pow(init=2.0)

        def forward(self, x):
            reductions = F.sum, F.mean, F.max, F.min
            reduced = [f(x, axis, keepdim=axis == 0) for f in reductions for axis in (None, 0)]
            reduced += [f(torch.stack([x, x * 2])) for f in reductions]
            return torch.stack([self.prelu(x), self.lerp(x, x * 3), self.pow(x), *reduced])

    check_onnx_export(Scalars(), torch.tensor(-2.0), dynamo, str(tmp_path / "model.onnx"))


def test_fx_trace_calls_kernels(device):
    model, x = AllLayersModel().to(device), make_batch(device)
    model.prelus.append(nn.PReLU(4, inplace=True, device=device))
    traced = torch.fx.symbolic_trace(model)
    with assert_kernels_called("prelu_forward", "lerp_backward"):
        assert_close(run_model(model, x, traced), run_model(model, x), rtol=1e-4, atol=1e-4)


def test_make_fx_records_only_torch_ops(device):
    from torch.fx.experimental.proxy_tensor import make_fx

    model, x = AllLayersModel().to(device), make_batch(device)
    graph = make_fx(model)(make_batch(device))
    assert "paddle_ops" not in graph.code
    assert_close(graph(x), model(x))


@needs_torchscript
def test_jit_trace_needs_no_package(device):
    model, x = AllLayersModel().to(device), make_batch(device, 5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = reload_script_module(torch.jit.trace(model, make_batch(device)))
    assert "paddle_ops::" not in str(traced.inlined_graph)
    assert_close(run_model(traced, x), run_model(model, x), rtol=1e-4, atol=1e-4)


@needs_torchscript
def test_jit_script_matches_eager(device):
    model, x = AllLayersModel().to(device), make_batch(device)
    model.prelus.append(nn.PReLU(4, inplace=True, device=device))
    assert_close(
        run_model(reload_script_module(torch.jit.script(model)), x),
        run_model(model, x),
        rtol=1e-4,
        atol=1e-4,
    )


def test_ops_pass_opcheck(device):
    def make_tensor(*shape, grad=True):
        return (torch.rand(shape, device=device) + 0.5).requires_grad_(grad)

    calls = [
        (ops.prelu.default, (make_tensor(2, 3, 4), make_tensor(3))),
        (
            ops.prelu.default,
            (make_tensor(2, 3, 4).mT, make_tensor(4, 3), "element", "NLC", make_tensor(3)),
        ),
        (ops.lerp.default, (make_tensor(2, 3), make_tensor(3), make_tensor(2, 1))),
        (ops.lerp.Scalar, (make_tensor(2, 3), make_tensor(3), 0.3)),
        (
            ops.lerp_.default,
            (make_tensor(2, 3, grad=False), make_tensor(3, grad=False), make_tensor(grad=False)),
        ),
        (ops.lerp_.Scalar, (make_tensor(2, 3, grad=False), make_tensor(3, grad=False), 0.3)),
        (ops.elementwise_pow.default, (make_tensor(2, 3), make_tensor(2), 0)),
        (ops.elementwise_pow.Scalar, (make_tensor(2, 3), 3)),
        (ops.elementwise_pow_grad.default, (make_tensor(2, 3), make_tensor(2, 3), make_tensor(3))),
        *(
            (getattr(ops, f"reduce_{op}").default, (make_tensor(2, 3, 4), axis))
            for op in ("sum", "mean", "max", "min")
            for axis in ([-1], [0])
        ),
    ]
    for op, args in calls:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_export_accepts_data_dependent_sizes(device):
    class RowSelector(torch.nn.Module):
        def forward(self, x):
            rows = x[x[:, 0] > 0.5]
            rows = ops.elementwise_pow(ops.lerp(rows, rows * 2, 0.3), rows)
            return ops.reduce_max(ops.prelu(rows, x[0]), [0])

    x = torch.rand(20, 3, device=device)
    assert_close(
        torch.export.export(RowSelector(), (x,)).run_decompositions().module()(x), RowSelector()(x)
    )


def test_compiled_ops_keep_input_memory_format(device):
    x, y = make_batch(device).contiguous(memory_format=torch.channels_last), make_batch(device)
    for op in (
        lambda: ops.lerp(x, y, y),
        lambda: ops.elementwise_pow(x, y),
        lambda: ops.prelu(x, y[0]),
    ):
        assert torch.compile(op, backend="aot_eager")().stride() == x.stride()


def test_compiled_converted_model_saves_no_extra_memory(device):
    pairs = [(torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.PReLU(8)) for _ in range(3)]
    model, saved_bytes = torch.nn.Sequential(*sum(pairs, ())).to(device), []
    for prepare in lambda m: m, torch_paddle_ops.convert:
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.append(t) or t, lambda t: t
        )
        with hooks, torch.autocast(device, torch.bfloat16):
            torch.compile(prepare(model))(torch.randn(4, 8, 32, 32, device=device))
        saved_bytes.append(sum(t.nbytes for t in saved))
    prelu_input_bytes = 3 * 4 * 8 * 32 * 32 * torch.bfloat16.itemsize
    assert prelu_input_bytes <= saved_bytes[1] <= 1.01 * saved_bytes[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_compiled_half_prelu_keeps_float32_slope(dtype, device):
    x, alpha, grad_output = reference.make_grid(
        [*reference.SPECIALS, -300],
        [0.2501, 0, -2],
        [300, 0, 1],
        dtype=torch.float32,
        device=device,
    )
    x, grad_output = x[None].to(dtype).requires_grad_(), grad_output[None].to(dtype)
    out = torch.compile(ops.prelu, fullgraph=True)(x, alpha.requires_grad_())
    actual = out, *torch.autograd.grad(out, [x, alpha], grad_output)
    for result, exact in zip(
        actual,
        reference.compute_prelu(*map(reference.to_float64, (grad_output, x, alpha))),
        strict=True,
    ):
        reference.assert_rounded(result.flatten(), exact.flatten())


COMPILE_PRELU_SCRIPT = """
import torch, torch_paddle_ops
from torch._dynamo.utils import counters
x = torch.ones(1, 1, device="meta")
torch.compile(torch.sin)(x)  # makes torch hash its config before the package adds its key
counters.clear()
compiled = torch.compile(torch_paddle_ops.functional.prelu)
print(compiled(x, x).dim(), counters["aot_autograd"]["autograd_cache_hit"])
"""


# The backend is found through its entry point, and the graph has no paddle_ops operator.
COMPILE_WITH_BACKEND_SCRIPT = """
import torch
from torch._dynamo.utils import counters
x = torch.ones(2**16, 2, requires_grad=True)
compiled = torch.compile(torch.prelu, backend="paddle_ops")
out = compiled(x, torch.ones(2, requires_grad=True))
out.backward(out)  # after which the cache has both graphs
print(out.dim(), counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.parametrize(
    ("script", "name", "old", "new"),
    [
        (COMPILE_PRELU_SCRIPT, "prelu.py", "=_composite", "=lambda *a: _composite(*a)[None]"),
        (
            COMPILE_WITH_BACKEND_SCRIPT,
            "compiled.py",
            "OpaquePrelu.apply",
            "lambda *a: OpaquePrelu.apply(*a)[None]",
        ),
    ],
    ids=["decomposition", "backend"],
)
def test_disk_cache_after_source_edit_misses(script, name, old, new, tmp_path):
    package = Path(torch_paddle_ops.__file__).parent
    package_copy = shutil.copytree(
        package,
        tmp_path / package.name,
        ignore=shutil.ignore_patterns("__pycache__"),
        copy_function=os.symlink,
    )
    project = (ROOT / "pyproject.toml").read_text()
    entry_points = re.search(r"entry-points\.(.*\n.*)", project)[1].replace('"', "")
    (metadata := tmp_path / "torch_paddle_ops.dist-info").mkdir()
    (metadata / "entry_points.txt").write_text(f"[{entry_points}")
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    environment["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # or an empty cache makes it compile probes

    def run():
        command = [sys.executable, "-B", "-c", script]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert [run(), run()] == [["2", "0"], ["2", "1"]]
    module = package_copy / "ops" / name
    source = module.read_text()
    module.unlink()
    module.write_text(source.replace(old, new))
    assert run() == ["3", "0"]
