"""torch.compile(backend="paddle_ops"). Inductor is slow, so most tests stop after AOTAutograd."""

import copy
import itertools
import json
import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.fused import (
    CubeFunction,
    CustomForwardModel,
    compile_without_inductor,
    force_memory_format,
    make_images,
    make_prelu,
    profile_kernels,
    randomize_state,
)
from tests.support.reference import ops
from torch_paddle_ops import convert, functional, fuse
from torch_paddle_ops.backend import compile_graph
from torch_paddle_ops.graph import heuristics
from torch_paddle_ops.graph.patterns import norm as norm_pattern
from torch_paddle_ops.nn import NormPReLU
from torch_paddle_ops.ops.operands import DTYPE_CODES


@pytest.fixture(autouse=True)
def _reset_compiler_and_size_thresholds(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(heuristics, "MIN_ELEMENT_COUNTS", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(norm_pattern, "MIN_COMPILED_SPATIAL_SIZE", 0)


def assert_same_steps(model, x, eager=None, backend=compile_without_inductor, **options):
    """Compares two steps with eager, and returns the second step's norm, PReLU and bias counts."""
    eager = eager or copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend, **options)
    assert_close(run_step(compiled, x), run_step(eager, x))
    with profile_kernels() as kernel_calls:
        actual = run_step(compiled, x)
    assert_close(actual, run_step(eager, x))
    return kernel_calls.norm_count, kernel_calls.prelu_count, kernel_calls.bias_count


def run_step(model, x):
    x = x.detach().clone().requires_grad_()
    out = model(x)
    grad_inputs = [x, *(p for p in model.parameters() if p.requires_grad)]
    gradients = out.requires_grad and torch.autograd.grad(
        out.sin().sum(), grad_inputs, allow_unused=True
    )
    return out, out.stride(), gradients, [buffer.clone() for buffer in model.buffers()]


def make_batch_norm(**options):
    return randomize_state(nn.BatchNorm2d(3, **options))


def make_model(forward_function, **extra):
    return CustomForwardModel(
        forward_function, **{"norm": make_batch_norm(), "second": make_batch_norm()} | extra
    )


def run_conv_norm_prelu(m, x):
    return m.act(m.norm(m.conv(x)))


def run_residual_block(m, x):
    out = m.norm(m.conv(x))
    out += m.second(m.other(x))
    return m.relu(out)


def mutate_residual(m, x):
    y = x * 2
    out = m.act(m.norm(x.sin()) + y)
    return out * y.mul_(3)


def mutate_biases(m, x):
    out = run_conv_norm_prelu(m, x) + m.act(m.other(x))
    m.conv.bias.data.mul_(0.5), m.other.bias.data.mul_(0.5)
    return out


def run_with_graph_break(m, x):
    x = run_conv_norm_prelu(m, x)
    torch._dynamo.graph_break()
    return m.relu(m.second(m.other(x)))


def run_custom_ops(m, x):
    norm = m.norm
    x = functional.group_norm_prelu(m.conv(x), 1, norm.weight, alpha=m.act.weight, residual=x)
    return ops.batch_norm_prelu(x, norm.running_mean, norm.running_var, None, None, True, 0.3, 0.1)


def run_partly_in_no_grad(m, x):
    with torch.no_grad():
        y = run_conv_norm_prelu(m, x)
    return run_conv_norm_prelu(m, x + y)


@torch.compiler.allow_in_graph
def compute_input_gradient(out, x):
    return torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0]


def run_with_gradient_penalty(m, x):
    x = x * 2
    return compute_input_gradient(m.act(m.other(run_conv_norm_prelu(m, x))), x)


def freeze_in_eval_mode(layer):
    return layer.requires_grad_(False).eval()


# Each model factory, with the expected norm, PReLU and bias counts.
MODELS = {
    "batch norm": (lambda: make_model(run_conv_norm_prelu), (1, 0, 1)),
    "evaluation": (lambda: make_model(run_conv_norm_prelu).eval(), (1, 0, 1)),
    "instance norm": (
        lambda: make_model(
            run_conv_norm_prelu, norm=nn.InstanceNorm2d(3, affine=True, track_running_stats=True)
        ),
        (1, 0, 1),
    ),
    "PReLU first": (
        lambda: make_model(
            lambda m, x: m.norm(m.act(m.conv(x))), norm=randomize_state(nn.GroupNorm(1, 3))
        ),
        (1, 0, 1),
    ),
    "residual block": (lambda: make_model(run_residual_block), (2, 0, 2)),
    "PReLU alone": (lambda: make_model(lambda m, x: m.act(m.conv(x))), (0, 1, 1)),
    "later mutation": (lambda: make_model(mutate_residual), (1, 0, 0)),
    "graph break": (lambda: make_model(run_with_graph_break), (2, 0, 2)),
    "no_grad": (lambda: make_model(run_partly_in_no_grad), (1, 0, 1)),
    "norm shared with Inductor": (
        lambda: make_model(lambda m, x: run_conv_norm_prelu(m, F.mish(m.norm(x)))),
        (1, 0, 1),
    ),
    "custom Function": (
        lambda: make_model(lambda m, x: CubeFunction.apply(run_conv_norm_prelu(m, x))),
        (1, 0, 1),
    ),
    "second derivative": (lambda: make_model(run_with_gradient_penalty), (1, 1, 2)),
    "custom ops": (lambda: make_model(run_custom_ops), (2, 0, 1)),
    "NormPReLU": (
        lambda: make_model(
            lambda m, x: m.both(m.conv(x), x),
            both=NormPReLU(make_batch_norm(momentum=None), make_prelu()),
        ),
        (1, 0, 1),
    ),
    "later mutation of graph input": (lambda: make_model(mutate_biases), (0, 0, 0)),
    # Inductor fuses these with adjacent operations.
    "SiLU": (lambda: make_model(lambda m, x: F.silu(m.norm(m.conv(x)))), (1, 0, 1)),
    "Mish": (lambda: make_model(lambda m, x: F.mish(m.norm(m.conv(x)))), (0, 0, 0)),
    "ReLU first": (lambda: make_model(lambda m, x: m.norm(m.conv(x).relu())), (1, 0, 1)),
    "frozen": (
        lambda: make_model(
            run_conv_norm_prelu,
            norm=freeze_in_eval_mode(make_batch_norm()),
            act=freeze_in_eval_mode(make_prelu()),
        ),
        (0, 0, 0),
    ),
    "PReLU of a sum": (lambda: make_model(lambda m, x: m.act(m.conv(x) + x)), (0, 0, 0)),
    "transform": (
        lambda: make_model(lambda m, x: torch.vmap(lambda y: m.act(m.conv(y)))(x[None])[0]),
        (0, 0, 0),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_backend_calls_expected_kernels(name, device):
    build_model, expected_counts = MODELS[name]
    assert assert_same_steps(build_model().to(device), make_images(device)) == expected_counts


@pytest.mark.parametrize("prepare", [fuse, convert])
def test_backend_on_fused_or_converted_model_calls_kernels(prepare, device):
    model = make_model(lambda m, x: m.act(m.other(run_conv_norm_prelu(m, x)))).to(device)
    eager = copy.deepcopy(model)
    assert assert_same_steps(prepare(model), make_images(device), eager, fullgraph=True) == (
        1,
        1,
        2,
    )


@pytest.mark.parametrize("grad_enabled", [True, False])
def test_disk_cache_distinguishes_autocast_dtypes(grad_enabled, device):
    model, x = nn.Conv2d(3, 3, 1, bias=False).to(device), make_images(device).float()
    for dtype in torch.float16, torch.bfloat16:
        torch.compiler.reset()
        with (
            torch.autocast(device, dtype),
            torch.set_grad_enabled(grad_enabled),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        ):
            assert torch.compile(model, backend=compile_graph)(x).dtype == dtype


@pytest.mark.parametrize("backend", [compile_without_inductor, compile_graph])
def test_backend_with_two_users_sums_gradients_in_kernel(backend, device):
    model = make_model(lambda m, x: m.conv(h := run_residual_block(m, x)).tanh() + h).to(device)
    with profile_kernels() as kernel_calls:
        actual = run_step(
            torch.compile(copy.deepcopy(model), backend=backend), x := make_images(device)
        )
    assert_close(actual, run_step(model, x))
    assert kernel_calls.grad_sum_count == 1


def test_backend_with_in_graph_grad_returns_full_gradient():
    def forward_function(m, x):
        h = run_residual_block(m, x)
        return compute_input_gradient(m.conv(h).tanh() + h, h)

    model, x = make_model(forward_function), make_images()
    actual = run_step(torch.compile(copy.deepcopy(model), backend=compile_without_inductor), x)
    assert_close(actual, run_step(model, x))


def test_backend_before_view_keeps_eager_strides(device):
    model = make_model(lambda m, x: m.act(m.norm(x)).view(2, -1), norm=nn.InstanceNorm2d(3))
    x = make_images(device).contiguous(memory_format=torch.channels_last)
    assert assert_same_steps(model.to(device), x) == (1, 0, 0)


def test_backend_with_3d_region_uses_channels_last_internally(device):
    conv3d_layers = {name: nn.Conv3d(3, 3, 2) for name in ("conv", "other")}
    model = make_model(
        lambda m, x: m.other(run_conv_norm_prelu(m, x)), norm=nn.InstanceNorm3d(3), **conv3d_layers
    )
    x = torch.randn(2, 3, 4, 4, 4, dtype=torch.float64, device=device)
    expected, inputs = run_step(copy.deepcopy(model.to(device)), x), []

    def record_inputs_and_compile(module, example):
        run = compile_without_inductor(module, example)
        inputs.extend(node.args[0] for node in module.graph.nodes if node.target is torch.conv3d)
        return run

    with force_memory_format("channels_last"):
        actual = run_step(torch.compile(model, backend=record_inputs_and_compile), x)
    assert inputs[0].args[2] == torch.channels_last_3d
    assert inputs[1].args[0].target is ops.compiled_norm.default
    assert_close(actual, expected)
    assert all(grad.is_contiguous() for grad in actual[2] if grad is not None)


def test_backend_skips_inference_and_small_tensors(device, monkeypatch):
    with torch.no_grad():
        assert assert_same_steps(
            make_model(run_conv_norm_prelu).to(device), make_images(device)
        ) == (0, 0, 0)
    monkeypatch.setitem(heuristics.MIN_ELEMENT_COUNTS, device, make_images().numel() + 1)
    assert assert_same_steps(make_model(run_conv_norm_prelu).to(device), make_images(device)) == (
        0,
        0,
        0,
    )


def test_backend_under_checkpoint_updates_running_stats_once(device):
    model = make_model(lambda m, x: checkpoint(run_conv_norm_prelu, m, x, use_reentrant=False)).to(
        device
    )
    eager = copy.deepcopy(model)
    eager.forward_function = run_conv_norm_prelu
    assert assert_same_steps(model, make_images(device), eager, fullgraph=True) == (2, 0, 2)


def test_backend_with_dynamic_shapes_compiles_once_and_guards_attributes(device):
    model = make_model(
        lambda m, x: F.leaky_relu(m.second(run_conv_norm_prelu(m, x)), m.slope), slope=0.2
    ).to(device)
    eager = copy.deepcopy(model)
    assert assert_same_steps(model, make_images(device), eager, dynamic=True) == (2, 0, 1)
    compiled = torch.compile(model, backend=compile_without_inductor, dynamic=True)
    x = torch.randn(5, 3, 7, 7, device=device, dtype=torch.float64)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(run_step(compiled, x), run_step(eager, x))
    for variant in model, eager:
        variant.norm.eps, variant.norm.momentum, variant.slope = 0.5, 0.7, 0.4
    assert_close(run_step(compiled, x), run_step(eager, x))


def test_backend_skips_data_dependent_sizes(device):
    model = make_model(lambda m, x: m.act(m.linear(x[x[..., 0] > 0])), linear=nn.Linear(6, 3))
    assert assert_same_steps(model.to(device), make_images(device), fullgraph=True) == (0, 0, 0)


def test_backend_under_autocast_matches_float64(device):
    depthwise = nn.Conv2d(3, 3, 1, groups=3)
    model = (
        make_model(lambda m, x: m.act(m.other(run_conv_norm_prelu(m, x))), other=depthwise)
        .float()
        .to(device)
    )
    x = make_images(device).float()
    exact = run_step(copy.deepcopy(model).double(), x.double())
    model.compile(backend=compile_without_inductor)
    with torch.autocast(device, torch.bfloat16):
        actual = run_step(model, x)
        with profile_kernels() as kernel_calls:
            model(x.requires_grad_())
    assert (kernel_calls.norm_count, kernel_calls.prelu_count, actual[0].dtype) == (
        1,
        1,
        torch.bfloat16,
    )
    # On the CPU, Inductor's convolution adds the bias.
    assert kernel_calls.bias_count == (0 if device == "cpu" else 2)
    assert_close(actual[0].double(), exact[0], rtol=0.03, atol=0.03)
    assert_close(actual[3], exact[3], rtol=0.01, atol=0.01, check_dtype=False)


def generate_layouts():
    for shape in (2, 3, 4, 5), (1, 3, 4, 4), (2, 3, 1, 4):
        for order in itertools.permutations(range(4)):
            yield torch.empty_permuted(shape, order)
    x = torch.empty(2, 3, 4, 10).contiguous(memory_format=torch.channels_last)
    yield from (x[..., ::2], x[..., :5], x[:1].expand_as(x), x[:, :, 0].unfold(2, 3, 1))


def test_fake_kernels_match_real_strides(device):
    def get_output_metadata(x):
        values, grad_output = (
            x.new_ones(3),
            torch.ones_like(x.mT, memory_format=torch.contiguous_format).mT,
        )
        operands, config = (x, grad_output, *[values] * 4, None), (3, True, 0.1, 1.0, False, False)
        out, saved = ops.opaque_norm(*operands, None, None, DTYPE_CODES[x.dtype], *config)
        dtype_codes = *[DTYPE_CODES[values.dtype]] * 4, False
        results = [
            *(out, saved, *ops.opaque_prelu(x, values, 1, values, 1)),
            *ops.opaque_norm_gradients(
                grad_output,
                x,
                grad_output,
                saved,
                False,
                0b101111,
                *dtype_codes,
                *config,
                None,
                None,
            ),
            *ops.opaque_norm_gradients(
                grad_output, x, None, saved, False, 3, *dtype_codes, *config, grad_output, None
            ),
            *ops.opaque_prelu_gradients(grad_output, x, values, 1, values, 1, 0b101),
        ]
        return [(t.shape, t.stride(), t.dtype) for t in results]

    for x in generate_layouts():
        x = torch.empty(1000, device=device).normal_().as_strided(x.shape, x.stride())
        with FakeTensorMode() as mode:
            fake_metadata = get_output_metadata(mode.from_tensor(x))
        assert fake_metadata == get_output_metadata(x)


def test_inductor_layout_optimization_adds_no_copies(device):
    def run_block(m, x):
        x = m.act(m.conv(x))
        out = m.second(m.other(m.act(m.norm(x))))
        return m.head(m.relu(out + x))

    model = make_model(run_block, head=nn.Conv2d(3, 3, 1)).to(device)
    exact = run_step(copy.deepcopy(model), x := make_images(device))
    options = {"force_layout_optimization": True}
    compiled = torch.compile(model.float(), backend=compile_graph, options=options)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual, codes = run_and_get_code(run_step, compiled, x.float())
    assert_close(actual, exact, rtol=1e-4, atol=1e-4, check_dtype=False)
    forward, backward = (code[code.index("def call(") :] for code in codes)
    assert re.findall(r"= torch.ops.paddle_ops.(\w+)", forward + backward) == [
        *("opaque_prelu", "opaque_norm", "opaque_norm"),
        *("opaque_norm_gradients", "opaque_norm_gradients", "opaque_prelu_gradients"),
    ]
    # Only the graph's inputs and outputs change format. No running statistic is copied.
    allocated = r"empty_strided_\w+\(\(([\d, ]+)\)"
    for code in forward, backward:
        sizes = re.findall(allocated, code)
        assert set(sizes) <= {"2, 3, 6, 6"} or (code is backward and device == "cuda")
        assert sizes.count("2, 3, 6, 6") <= 2


@pytest.mark.parametrize(
    ("region_format", "expected"), [(None, [1152, 1, 288, 72]), ("contiguous", [1152, 16, 4, 1])]
)
def test_inductor_keeps_contiguous_region_contiguous(region_format, expected, device, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 72, 3), nn.Conv2d(72, 72, 3)).to(device)
    compiled, x = torch.compile(model, backend=compile_graph), make_images(device).float()
    with force_memory_format(region_format):
        compiled(x)
    with torch.autograd.profiler.profile(record_shapes=True, use_kineto=True) as profile:
        compiled(x)
    profile.export_chrome_trace(str(path := tmp_path / "trace.json"))
    events = json.loads(path.read_text())["traceEvents"]
    calls = [event["args"] for event in events if event["name"] == "aten::convolution"]
    strides = [call["Input Strides"][0] for call in calls if call["Input Dims"][0] == [2, 72, 4, 4]]
    assert strides == [expected]


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "use_cpp_fake_tensor"), reason="needs C++ fake tensors"
)
@pytest.mark.parametrize("name", ["batch norm", "PReLU alone", "transform"])
def test_backend_with_cpp_fake_tensors_calls_expected_kernels(name, device):
    with torch._dynamo.config.patch(use_cpp_fake_tensor=True):
        test_backend_calls_expected_kernels(name, device)


def test_backend_in_reduce_overhead_mode_matches_eager(device):
    model = make_model(run_conv_norm_prelu).to(device)
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, backend=compile_graph, mode="reduce-overhead")
    for _ in range(4):  # a GPU warms up, records and replays
        x = make_images(device)
        assert_close(run_step(compiled, x), run_step(eager, x))


def test_backend_with_unknown_option_raises():
    compiled = torch.compile(torch.sin, backend=compile_graph, options={"no_such_option": 1})
    with pytest.raises(RuntimeError, match="Unexpected optimization option no_such_option"):
        compiled(torch.ones(1))


def test_backend_saves_no_more_memory_than_fuse(device):
    def measure_saved_bytes(model):
        saved = {}

        def pack(tensor):
            saved[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model(make_images(device, 16))
        return sum(saved.values())

    model = make_model(
        lambda m, x: m.other(m.relu(m.second(m.conv(y := run_conv_norm_prelu(m, x))) + y))
    ).to(device)
    compiled = torch.compile(copy.deepcopy(model), backend=compile_without_inductor)
    assert 0 < measure_saved_bytes(compiled) <= 1.01 * measure_saved_bytes(fuse(model))
