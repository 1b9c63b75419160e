"""A fused model behaves like the eager model, for any forward and any later modification."""

import contextlib
import copy
import dataclasses
import functools
import gc
import io
import pickle
import random
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

from tests.support.fused import (
    CubeFunction,
    CustomForwardModel,
    assert_same_step,
    make_conv_prelu,
    make_fused_and_eager_models,
    make_images,
    profile_kernels,
    run_training_step,
)
from tests.support.marks import needs_cuda, needs_torchscript
from tests.support.processes import ROOT, run_script
from tests.support.reference import OpRecorder
from torch_paddle_ops import fuse


def make_captured_and_eager_models(model, inplace=False):
    """Returns the fused and eager models, after a call that captures the fused one."""
    fused, eager = make_fused_and_eager_models(model, inplace)
    assert assert_same_step(fused, eager, make_images()).bias_count
    return fused, eager


def test_fuse_keeps_classes_and_state():
    model = make_conv_prelu(nn.BatchNorm2d(3))
    before = repr(model), [type(m) for m in model.modules()], list(model.state_dict())
    parameters = list(model.parameters())
    fuse(model)(make_images())
    assert (repr(model), [type(m) for m in model.modules()], list(model.state_dict())) == before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_dtype_or_device_change_after_fuse_matches_eager(device):
    model = make_conv_prelu(nn.BatchNorm2d(3)).float()
    fused, eager = make_fused_and_eager_models(model)
    assert_same_step(fused, eager, make_images().float(), second_order=False, atol=1e-3, rtol=1e-3)
    eager.load_state_dict(fused.state_dict())
    fused.to(device).double(), eager.to(device).double()
    assert assert_same_step(fused, eager, make_images(device)).bias_count == 1
    assert_close(model.state_dict(), eager.state_dict())
    assert model[2].num_batches_tracked == 2


class AddOne(nn.Module):
    def forward(self, bias):
        return bias + 1


def replace_forward(layer):
    layer.forward = lambda x: type(layer).forward(layer, x) * 2


CHANGES = {
    "parametrized bias": lambda m: parametrize.register_parametrization(m[0], "bias", AddOne()),
    "pruning": lambda m: prune.l1_unstructured(m[0], "bias", 1),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "frozen layer": lambda m: m[0].requires_grad_(False),
    "all frozen": lambda m: m.requires_grad_(False),
    "one slope": lambda m: setattr(m[1].weight, "data", m[1].weight.data[:1]),
    "layer's setting": lambda m: setattr(m[0], "stride", (2, 2)),
    "norm's setting": lambda m: setattr(m[2], "eps", 0.5),
    "one layer in evaluation": lambda m: m[2].eval(),
    "another layer": lambda m: m.__setitem__(1, nn.Tanh()),
    "one more layer": lambda m: m.insert(1, nn.Tanh()),
    "another class": lambda m: setattr(m[1], "__class__", nn.Identity),
    "layer's forward": lambda m: replace_forward(m[0]),
    "model's forward": replace_forward,
    "channels-last weights": lambda m: m.to(memory_format=torch.channels_last),
    "hook": lambda m: m[0].register_forward_hook(lambda _, args, out: out * 2),
    "pre-hook": lambda m: m[1].register_forward_pre_hook(lambda _, args: args[0] - 1),
    "backward hook": lambda m: m[1].register_full_backward_hook(
        lambda _, grad_input, grad_output: (grad_input[0] * 2,)
    ),
    "legacy hook": lambda m: m[0].register_backward_hook(
        lambda _, grad_input, grad_output: (grad_input[0], grad_input[1], grad_input[2] * 2)
    ),
    "bias's hook": lambda m: m[0].bias.register_hook(lambda grad_output: grad_output * 2),
    "model's hook": lambda m: m.register_forward_hook(lambda _, args, out: out + args[0]),
    "model's pre-hook": lambda m: m.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "model's keyword hooks": lambda m: (
        m.register_forward_pre_hook(lambda _, a, k: ((), {"input": a[0] * 2}), with_kwargs=True),
        m.register_forward_hook(lambda _, a, k, out: out + k["input"], with_kwargs=True),
    ),
    "model's backward hook": lambda m: m.register_full_backward_pre_hook(
        lambda _, grad_output: (grad_output[0] * 2,)
    ),
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("name", CHANGES)
def test_model_change_after_capture_matches_eager(name):
    fused, eager = make_captured_and_eager_models(make_conv_prelu(nn.BatchNorm2d(3)), inplace=True)
    CHANGES[name](fused), CHANGES[name](eager)
    assert_same_step(fused, eager, make_images(), second_order="hook" not in name)


def test_global_hook_and_patched_class_match_eager(monkeypatch):
    fused, eager = make_captured_and_eager_models(make_conv_prelu())
    with nn.modules.module.register_module_forward_hook(lambda _, args, out: out * 2):
        assert_same_step(fused, eager, make_images())
    monkeypatch.setattr(nn.PReLU, "forward", lambda self, x: x.tanh())
    assert_same_step(fused, eager, make_images())


def test_hook_on_unregistered_module_is_called():
    fused, eager = make_captured_and_eager_models(
        CustomForwardModel(
            lambda m, x: m.hidden[0](m.pair(x)), pair=make_conv_prelu(), hidden=[make_conv_prelu()]
        )
    )
    grad_outputs = []
    for model in fused, eager:
        model.hidden[0][0].register_full_backward_hook(
            lambda _, grad_input, grad_output: grad_outputs.append(grad_output[0])
        )
    assert assert_same_step(fused, eager, make_images(), second_order=False).bias_count == 1
    assert len(grad_outputs) == 2


@pytest.mark.parametrize("autocast", [False, True])
def test_parameter_update_before_backward_matches_eager(autocast):
    """The eager backward reads no bias and, under autocast, only copies of the parameters."""
    gradients = []
    for model in make_fused_and_eager_models(nn.Sequential(nn.Conv2d(3, 3, 1), nn.PReLU(3, 0.5))):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=autocast):
            out = model(x := make_images().float().requires_grad_())
        with torch.no_grad():
            for parameter in model.parameters() if autocast else [model[0].bias]:
                parameter += 5
        gradients.append(torch.autograd.grad(out.sum(), x))
    assert_close(*gradients)


@needs_torchscript
def test_torchscript_child_is_trained():
    models = []
    for prepare in fuse, lambda m: m:
        torch.manual_seed(0)
        models.append(model := make_conv_prelu(torch.jit.script(nn.Conv2d(3, 3, 1).double())))
        before = model[2].weight.clone()
        with profile_kernels() as kernel_calls:
            prepare(model)(make_images()).sum().backward()
        assert kernel_calls.bias_count == (prepare is fuse)
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert not torch.equal(model[2].weight, before)
    assert_close(*(model.state_dict() for model in models))


def test_closure_over_model_reads_current_mode():
    model = CustomForwardModel(None)
    model.forward_function = lambda m, x: m.act(m.conv(x)) * (2 if model.training else 3)
    fused, x = fuse(model), make_images()
    assert_close(fused(x) / 2, fused.eval()(x) / 3)


CACHE = {}


def fill_caches(m, x):
    if "grid" not in CACHE:
        CACHE["grid"] = torch.arange(6.0) + numpy.random.rand()
    if type(m).table is None:
        type(m).table = x.detach().mean()
    return m.act(m.conv(x)) + CACHE["grid"] + m.table


def test_forward_that_fills_caches_matches_eager(monkeypatch):
    results = []
    for model in make_fused_and_eager_models(CustomForwardModel(fill_caches)):
        CACHE.clear(), numpy.random.seed(0), torch.manual_seed(1)
        monkeypatch.setattr(CustomForwardModel, "table", None, raising=False)
        first = model(make_images())
        with profile_kernels() as kernel_calls:
            second = model(make_images())
        results.append(
            (first, second, CACHE["grid"], CustomForwardModel.table, numpy.random.rand())
        )
        assert kernel_calls.bias_count == (len(results) == 1)
    assert_close(*results)


def append_to_log(m, x):
    m.log.append(len(m.log))
    return m.pair(x) + len(m.log)


def print_message(m, x):
    print("once")
    return m.pair(x)


def emit_warning(m, x):
    warnings.warn("once", stacklevel=1)
    return m.pair(x)


def register_tensor_hook(m, x):
    h = m.conv(x)
    h.register_hook(lambda grad_output: grad_output * 2)
    return CubeFunction.apply(h) + m.act(h) + m.pair(x)


def scale_in_place(m, x):
    h = m.conv(x)
    h.mul_(3)
    return CubeFunction.apply(h) + m.act(h) + m.pair(x)


def assign_data(m, x):
    h, t = m.conv(x), torch.empty(0, dtype=x.dtype)
    t.data = h
    return m.act(h) + t + m.pair(x)


def alias_through_dlpack(m, x):
    h = m.conv(x)
    return m.act(h) + torch.from_dlpack(h.detach()) + m.pair(x)


def retain_gradient(m, x):
    h = m.conv(x)
    out = m.act(h)
    h.retain_grad()
    return out + torch.autograd.grad(out.sum(), h, create_graph=True)[0] + m.pair(x)


def catch_index_error(m, x):
    try:
        extra = x.flatten()[torch.full([1], 10**6)]
    except IndexError:
        extra = 1
    return m.pair(x) + extra


def detach_in_place(m, x):
    h = m.act(m.conv(x))
    first = h * 2
    h.detach_()
    return first + h + m.pair(x)


@functools.cache
def get_cached_noise():
    return torch.randn(6)


FORWARDS = {
    **{
        f.__name__: f
        for f in (
            append_to_log,
            print_message,
            emit_warning,
            register_tensor_hook,
            scale_in_place,
            assign_data,
        )
    },
    **{
        f.__name__: f
        for f in (alias_through_dlpack, retain_gradient, catch_index_error, detach_in_place)
    },
    "Python's random": lambda m, x: m.pair(x) * random.random(),
    "NumPy's random": lambda m, x: m.pair(x) * numpy.random.rand(),
    "torch's random": lambda m, x: nn.functional.dropout(m.pair(x + torch.rand_like(x))),
    "cached function": lambda m, x: m.pair(x) + get_cached_noise(),
    "is_compiling": lambda m, x: m.pair(x) + torch.compiler.is_compiling(),
    "item": lambda m, x: m.pair(x) * x.max().item(),
    "mask": lambda m, x: m.pair(x)[x > 0],
    "vmap": lambda m, x: torch.func.vmap(m.act)(x[None])[0] + m.pair(x),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_forward_side_effects_match_eager(name, capfd):
    results, effects = [], []
    get_cached_noise()
    for model in make_fused_and_eager_models(
        CustomForwardModel(FORWARDS[name], pair=make_conv_prelu(), log=[]), inplace=True
    ):
        random.seed(0), numpy.random.seed(0), torch.manual_seed(1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results.append([run_training_step(model, make_images()) for _ in range(3)])
        random_values = random.random(), numpy.random.rand(), torch.rand(1).item()
        effects.append(
            (model.log, random_values, capfd.readouterr(), [str(w.message) for w in caught])
        )
        if len(results) == 1:
            assert model.fusion_report[1].layers == ("pair.0",)
    assert_close(*results)
    assert effects[0] == effects[1]


def assert_small_input(m, x):
    assert x.sum() < 1000, "too large"
    return m.act(m.conv(x))


def index_by_data(m, x):
    with torch.no_grad(), torch.autocast("cpu"):
        row = x.flatten()[x.max().long()]
    return m.act(m.conv(x)) + row


def log_and_index(m, x):
    m.log.append(1)
    return index_by_data(m, x)


@pytest.mark.parametrize(
    ("forward_function", "invalid_input"),
    [
        (lambda m, x: m.act(m.conv(x)), make_images()[:, :2]),
        (lambda m, x: m.act(m.conv(x)), make_images().float()),
        (lambda m, x: m.act(m.conv(x)), None),
        (lambda m, x: m.act(x), make_images()[:, :2]),
        (lambda m, x: m.act(x), make_images().float()),
        (assert_small_input, make_images() + 1000),
        (index_by_data, make_images() + 1000),
        (log_and_index, make_images() + 1000),
    ],
)
def test_forward_errors_match_eager(forward_function, invalid_input, capfd):
    outcomes = []
    fused, eager = make_fused_and_eager_models(CustomForwardModel(forward_function, log=[]))
    for model in fused, eager:
        for _ in range(3):
            with pytest.raises(Exception) as error:
                model(invalid_input)
        outcomes.append((error.type, str(error.value), model.log, capfd.readouterr()))
        assert torch.is_grad_enabled()
        assert not torch.is_autocast_enabled("cpu")
    assert outcomes[0] == outcomes[1]
    valid_input = make_images().abs()
    assert (
        assert_same_step(fused, eager, valid_input).bias_count
        == assert_same_step(
            *make_fused_and_eager_models(CustomForwardModel(forward_function, log=[])), valid_input
        ).bias_count
    )


def test_autocast_inside_forward_matches_eager():
    def forward_function(m, x):
        with torch.autocast("cpu"):
            x = m.act(m.conv(x))
        return m.pair(x.float())

    fused, eager = make_fused_and_eager_models(
        CustomForwardModel(forward_function, pair=make_conv_prelu()).float()
    )
    kernel_calls = assert_same_step(
        fused, eager, make_images().float(), second_order=False, atol=0.1, rtol=0.05
    )
    assert (kernel_calls.prelu_count, kernel_calls.bias_count) == (2, 1)


class Options(dict):
    __getattr__ = dict.__getitem__  # so a missing attribute is a KeyError


@dataclasses.dataclass
class Result:
    out: torch.Tensor
    extra: dict


def test_container_arguments_and_results_match_eager():
    class Model(CustomForwardModel):
        def forward(self, pair, options, *, scale=1.0, **rest):
            h = self.pair(pair[0] + pair[1]) * scale * options["gain"]
            return Result(h, {"input": pair[0], **rest})

    fused, eager = make_fused_and_eager_models(Model(None, pair=make_conv_prelu()))
    pair = [make_images(), make_images()]
    for options in {"gain": 2}, Options(gain=3):
        for keywords in {}, {"scale": 0.5, "module": 1}:
            with profile_kernels() as kernel_calls:
                actual = fused(pair, options, **keywords)
            expected = eager(pair, options, **keywords)
            assert_close((actual.out, actual.extra), (expected.out, expected.extra))
            assert actual.extra["input"] is pair[0]
            assert kernel_calls.bias_count == 1


def test_default_device_applies_to_fused_forward():
    fused, x = (
        fuse(CustomForwardModel(lambda m, x: (m.pair(x), torch.ones(6)), pair=make_conv_prelu())),
        make_images(),
    )
    expected, _ = fused(x)
    with torch.device("meta"), profile_kernels() as kernel_calls:
        out, ones = fused(x)
        assert ones.is_meta
        assert torch.ones(1).is_meta
    assert_close(out, expected)
    assert kernel_calls.bias_count == 1


def test_capture_leaves_torch_state_unchanged():
    script = """
import torch
from torch_paddle_ops import fuse
import sys, threading
assert "torch._dynamo" not in sys.modules
model = fuse(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.PReLU()))
def get_state():
    validates = torch.distributions.Distribution._validate_args
    return dict(vars(torch.nn.Module)), validates, torch._dynamo.config.get_config_copy()
before = get_state()
first = threading.Thread(target=model, args=[torch.ones(2, 2)])
first.start(), first.join()  # no thread-local state may outlive the thread
model(torch.ones(3, 2))
assert model.fusion_report[0].layers and get_state() == before
"""
    assert run_script(script) == ""


def test_concurrent_calls_match_eager():
    shared, eager = make_fused_and_eager_models(make_conv_prelu(nn.Tanh()), inplace=True)
    x, barrier, call = make_images(), threading.Barrier(4), nn.Module.__call__
    expected = run_training_step(eager, x)

    def run_worker(role):
        barrier.wait()
        for _ in range(20 if role == "eager" else 3):
            private_model = fuse(copy.deepcopy(eager)) if role == "private" else None
            model = {"eager": eager, "private": private_model, "shared": shared}[role]
            assert_close(run_training_step(model, x), expected)
            assert role == "eager" or model.fusion_report[0].layers

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_worker, ["eager", "private", "shared", "shared"]))
    assert nn.Module.__call__ is call


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("segments", [1, 2, 3])
def test_checkpoint_sequential_matches_eager(segments, reentrant, device):
    results = []
    for model in make_fused_and_eager_models(
        nn.Sequential(make_conv_prelu(nn.BatchNorm2d(3)), *make_conv_prelu(), make_conv_prelu()).to(
            device
        ),
        True,
    ):
        torch.manual_seed(1)
        x = make_images(device).requires_grad_()
        with profile_kernels() as kernel_calls:
            out = checkpoint_sequential(model, segments, x, use_reentrant=reentrant)
        assert kernel_calls.bias_count == (0 if results else 2)
        out.sin().sum().backward()
        results.append((out, x.grad, [p.grad for p in model.parameters()], model.state_dict()))
    assert_close(*results)


OBSERVERS = {
    "hook": lambda model: model[0].register_forward_hook(lambda *_: None),
    "global hook": lambda _: nn.modules.module.register_module_forward_hook(lambda *_: None),
    "mode": lambda _: OpRecorder(),
}


@pytest.mark.parametrize("observer", OBSERVERS.values(), ids=OBSERVERS)
@pytest.mark.parametrize("observed_pass", ["forward", "backward"])
def test_checkpoint_observed_in_one_pass_matches_eager(observed_pass, observer):
    fused, eager = make_captured_and_eager_models(
        nn.Sequential(*make_conv_prelu(), *make_conv_prelu())
    )
    x = make_images()
    with observer(fused) if observed_pass == "forward" else contextlib.nullcontext():
        out = checkpoint(fused, x, use_reentrant=False)
    expected = torch.autograd.grad(eager(x).sum(), list(eager.parameters()))
    with observer(fused) if observed_pass == "backward" else contextlib.nullcontext():
        for _ in range(2):
            actual = torch.autograd.grad(out.sum(), list(fused.parameters()), retain_graph=True)
            assert_close(actual, expected)


def test_saved_tensor_hooks_receive_no_fake_tensor():
    fused, eager = make_fused_and_eager_models(make_conv_prelu(nn.Tanh()), inplace=True)
    saved_types = set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved_types.add(type(t)) or t.detach().clone(), lambda t: t
    ):
        assert assert_same_step(fused, eager, make_images(), second_order=False).bias_count == 1
    assert saved_types <= {torch.Tensor, nn.Parameter}


@pytest.mark.parametrize(
    "build_model",
    [
        make_conv_prelu,
        lambda: torch.fx.symbolic_trace(make_conv_prelu()),
        lambda: nn.Sequential(
            nn.Identity(), make_conv_prelu(), nn.Flatten(1, 2), nn.GRU(6, 2).double()
        ),
    ],
    ids=["Sequential", "GraphModule", "GRU"],
)
def test_copy_of_fused_model_is_unfused(build_model):
    fused, x = fuse(build_model()), make_images()
    with profile_kernels() as kernel_calls:
        expected = fused(x)
    assert kernel_calls.bias_count == 1
    torch.save(fused, stored := io.BytesIO())
    assert b"paddle" not in stored.getvalue()
    for model_copy in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        with profile_kernels() as kernel_calls:
            assert_close(model_copy(x), expected)
        assert kernel_calls.prelu_count == 0
        assert not getattr(model_copy, "fusion_report", None)


def test_copy_of_parametrized_model_is_independent():
    model = make_conv_prelu()
    parametrize.register_parametrization(model[1], "weight", AddOne())
    model_copy = copy.deepcopy(fuse(model))
    nn.init.zeros_(model_copy[1].parametrizations.weight.original)
    assert_close(model_copy[1](x := make_images()), x)


def test_data_parallel_replica_uses_replica_parameters():
    fused, eager = make_captured_and_eager_models(make_conv_prelu())
    replica = fused._replicate_for_data_parallel()
    for name, layer in fused.named_children():
        replica._modules[name] = layer_replica = layer._replicate_for_data_parallel()
        for key, parameter in layer.named_parameters():
            setattr(layer_replica, key, parameter * 2)
    doubled = {name: parameter * 2 for name, parameter in eager.named_parameters()}
    assert_close(replica(x := make_images()), torch.func.functional_call(eager, doubled, x))


@needs_cuda
def test_data_parallel_matches_eager():
    fused, eager = make_fused_and_eager_models(make_conv_prelu().cuda())
    assert_same_step(
        nn.DataParallel(fused, [0, 0]), nn.DataParallel(eager, [0, 0]), make_images("cuda")
    )


def test_deleted_model_is_freed_without_gc():
    fused = make_captured_and_eager_models(make_conv_prelu())[0]
    gc.collect(), gc.disable()
    try:
        weight = weakref.ref(fused[0].weight)
        del fused
        assert weight() is None
    finally:
        gc.enable()


def test_lazy_layers_are_fused_after_first_call():
    fused, x = fuse(nn.Sequential(nn.LazyLinear(3), nn.PReLU(3))), torch.randn(2, 4)
    first = fused(x)
    with profile_kernels() as kernel_calls:
        assert_close(fused(x), first)
    assert kernel_calls.bias_count == 1


def test_transforms_and_flop_counter_run_eager_forward(device):
    fused, eager = make_fused_and_eager_models(make_conv_prelu().to(device), inplace=True)
    fused(x := make_images(device))

    def run_transforms(model):
        halved = {name: p.detach() / 2 for name, p in model.named_parameters()}

        def loss(parameters, sample):
            return torch.func.functional_call(model, parameters, sample[None]).sin().sum()

        with FlopCounterMode(display=False) as counter:
            model(x)
        with torch.autograd.forward_ad.dual_level():
            dual = model(torch.autograd.forward_ad.make_dual(x, x))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        return (
            torch.func.functional_call(model, halved, x),
            torch.func.vmap(torch.func.grad(loss), (None, 0))(halved, x),
            torch.func.jvp(model, (x,), (x,)),
            tangent,
            counter.get_total_flops(),
        )

    assert_close(run_transforms(fused), run_transforms(eager))
    operators = []
    for model in fused, eager:
        with OpRecorder() as recorder:
            model(x)
        operators.append(recorder.names)
    assert operators[0] == operators[1]


def test_tracers_record_eager_forward():
    fused, eager = make_captured_and_eager_models(
        nn.Sequential(make_conv_prelu(), CustomForwardModel(lambda m, x: m.act(m.conv(x))))
    )
    x = make_images()
    tracers = [
        lambda m: torch.fx.symbolic_trace(m).code,
        lambda m: torch.export.export(m, (x,)).graph_module.code,
        lambda m: torch.export.export(m, (x,), strict=True).graph_module.code,
    ]
    if hasattr(torch.jit, "trace"):
        tracers += [
            lambda m: [node.kind() for node in torch.jit.trace(m, x).inlined_graph.nodes()],
            lambda m: torch.jit.script(m[0]).code,
        ]
    for trace in tracers:
        assert trace(fused) == trace(eager)
    if hasattr(torch.jit, "trace"):
        assert_close(torch.jit.script(fuse(eager[0]))(x), fused[0](x))


@pytest.mark.parametrize(
    "compile_mode", ["wrapped", "method", "submodule", "before fuse", "hooked", "graph break"]
)
def test_torch_compile_traces_eager_forward(compile_mode):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    model = CustomForwardModel(
        print_message if compile_mode == "graph break" else lambda m, x: m.pair(x),
        pair=make_conv_prelu(),
    )
    if compile_mode == "hooked":
        model.pair.register_forward_hook(lambda _, args, out: out * 2)
    eager = copy.deepcopy(model)
    if compile_mode == "before fuse":
        (
            model.pair.append(CustomForwardModel(lambda m, x: m.act(x))),
            eager.pair.append(model.pair[2]),
        )
        model.pair[2].compile(backend=backend)
    fused = fuse(model)
    if compile_mode == "method":
        fused.compile(backend=backend, fullgraph=True)
    elif compile_mode == "submodule":
        fused.pair = torch.compile(fused.pair, backend=backend, fullgraph=True)
    elif compile_mode != "before fuse":
        fused = torch.compile(fused, backend=backend, fullgraph=compile_mode != "graph break")
    with profile_kernels() as kernel_calls:
        assert_close(fused(x := make_images()), eager(x))
    assert kernel_calls.prelu_count == (compile_mode == "before fuse")
    assert "prelu" in "".join(graphs)


def test_capture_after_torch_compile_in_other_mode_succeeds():
    with torch.no_grad(), torch.autocast("cpu"):
        torch.compile(lambda x: x + 1, backend="eager")(make_images())
    make_captured_and_eager_models(make_conv_prelu())


def test_fused_layers_stored_by_0_1_0_load_as_torch_layers():
    stored = torch.load(ROOT / "tests" / "stored" / "0.1.0-fused.pt", weights_only=False)
    layer_classes = [nn.Linear, nn.Conv1d, nn.ConvTranspose1d, nn.Conv2d, nn.ConvTranspose2d]
    assert [type(model[0]) for model, *_ in stored] == [
        *layer_classes,
        nn.Conv3d,
        nn.ConvTranspose3d,
    ]
    for model, x, expected, state in stored:
        assert vars(model[0]).keys() <= vars(type(model[0])(1, 1, 1)).keys()
        assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert_close(pickle.loads(pickle.dumps(model))(x), expected)
        with profile_kernels() as kernel_calls:
            assert_close(fuse(model)(x), expected)
        assert kernel_calls.bias_count == 1
