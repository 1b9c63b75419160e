"""compare: its measurements, the models and inputs that it accepts, and the state it restores."""

import copy
import gc
import itertools
import math
import random
import threading
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_paddle_ops
from tests.support.fused import profile_kernels
from torch_paddle_ops import convert, fuse
from torch_paddle_ops.comparison import calls, differences, runner, snapshot, timing


def compare(model, *inputs, **keywords):
    return torch_paddle_ops.compare(model, *inputs, seconds=0, progress=False, **keywords)


def compare_variant(variant, model, *inputs):
    return runner.run_comparison(model, inputs, {}, {"other": variant}, 0, False)


def make_network(*extra):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.PReLU(8), *extra)


def make_images(device="cpu"):
    return torch.randn(4, 3, 8, 8, device=device)


class FunctionModel(nn.Module):
    """Runs `function` as its forward, which is never captured, so that these tests are fast."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.body = function, nn.Sequential(nn.Conv2d(3, 3, 1))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        try:
            return self.function(self, *args, **kwargs)
        finally:
            pass


def get_random_states():
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    _, keys, position, *_ = numpy.random.get_state()
    torch_states = [state.tolist() for state in (torch.get_rng_state(), *gpus)]
    return torch_states, random.getstate(), keys.tolist(), position


def get_state(model):
    tensors = [*model.parameters(), *model.buffers()]
    return (
        [(id(t), t.data_ptr(), t._version, t.tolist(), t.requires_grad) for t in tensors],
        [t.grad is not None and (id(t.grad), t.grad.tolist()) for t in tensors],
        [(type(m), {k: id(v) for k, v in vars(m).items()}) for m in model.modules()],
        get_random_states(),
    )


def test_compare_fusable_model_reports_measurements_and_table(device, capsys):
    model = make_network(nn.Dropout(0.5)).to(device, torch.float64)
    with profile_kernels() as seen:
        result = torch_paddle_ops.compare(model, make_images(device).double(), seconds=0)
    assert seen.norm_count and "aten::batch_norm" in seen.aten_ops
    assert list(result) == ["eager", "fuse"]
    for measurements in result.values():
        assert None not in (measurements.step, measurements.inference, measurements.first_step)
        assert (measurements.peak_memory is not None) == (device == "cuda")
    # The convolution's bias has a true gradient of zero, and dropout gets the same mask.
    assert 0 < result["fuse"].gradient_difference < 1e-12
    assert result["fuse"].output_difference < 1e-12
    assert [outcome.layers for outcome in result.fusion_report] == [("0", "1")]
    assert "gradients differ" in str(result) and "Fused 1 of 1 chains." in str(result)
    printed = capsys.readouterr()
    assert "compare: fuse, first step" in printed.err and not printed.out


@pytest.mark.parametrize("interruption", [None, KeyboardInterrupt])
def test_compare_during_training_restores_state(device, interruption):
    counts = Counter()

    def function(self, x):
        counts["all"] += 1
        if interruption and counts["all"] == 6:
            raise interruption
        self.count += 1
        self.history.append(random.random() + numpy.random.rand() + self.rng.random())
        self.cache.last, self.new = x, torch.rand(1, generator=self.generator)
        self.weight.data.mul_(0.5)
        self.clipped.data = self.clipped.data.clamp(-0.1, 0.1)
        self.average = self.average + 1
        return self.net(x.mul_(2)) * self.weight * external_leaf

    external_leaf = torch.ones((), device=device, requires_grad=True)
    model = FunctionModel(
        function,
        net=make_network(nn.Dropout(0.5), nn.BatchNorm2d(8).eval()),
        weight=nn.Parameter(torch.ones(1)),
        clipped=nn.Parameter(torch.ones(1)),
        average=nn.Buffer(torch.zeros(1)),
        count=0,
        history=[],
        cache=SimpleNamespace(),
        generator=torch.Generator(),
        rng=numpy.random.default_rng(0),
        lock=threading.Lock(),  # which cannot be copied
    ).to(device, torch.float64)
    x = make_images(device).double()
    model(x.clone()).sum().backward()
    pending = model(x.clone()).square().sum()
    parameters = list(model.net.parameters())
    expected = torch.autograd.grad(pending, parameters, retain_graph=True)
    hook_calls = []
    model.weight.register_post_accumulate_grad_hook(hook_calls.append)

    def get_full_state():
        generators = model.generator.get_state().tolist(), model.rng.bit_generator.state
        others = list(model.history), id(model.cache.last), external_leaf.grad.item(), x.tolist()
        return get_state(model), generators, others

    before = get_full_state()
    if interruption:
        with pytest.raises(interruption):
            compare(model, x)
    else:
        assert compare(model, x)["fuse"].output_difference < 1e-12
    assert get_full_state() == before and not hook_calls
    assert_close(torch.autograd.grad(pending, parameters, retain_graph=True), expected)
    pending.backward()
    assert len(hook_calls) == 1


def test_compare_interrupted_during_restore_restores_state(monkeypatch):
    model, x = FunctionModel(lambda self, x: self.norm(x), norm=nn.BatchNorm2d(3)), make_images()
    before, restore, timed_modes = get_state(model), snapshot.TensorContents.restore, []

    def restore_with_interrupt(self):
        if timed_modes == [True, False]:
            timed_modes.clear()
            raise KeyboardInterrupt
        restore(self)

    monkeypatch.setattr(snapshot.TensorContents, "restore", restore_with_interrupt)
    monkeypatch.setattr(
        runner.ModeBenchmark,
        "measure_times",
        lambda benchmark, seconds: timed_modes.append(benchmark.is_training),
    )
    with pytest.raises(KeyboardInterrupt):
        compare_variant(lambda model: model, model, x)
    assert get_state(model) == before


def test_compare_fused_model_uses_eager_baseline_and_stays_fused():
    model, x = fuse(convert(make_network())), make_images()
    model(x)
    before, report = get_state(model), (list(model.fusion_report), model.fusion_report.captures)
    assert compare(model, x)["fuse"].gradient_difference > 0
    assert get_state(model) == before
    with profile_kernels() as seen:
        model(x)
    assert seen.norm_count == 1
    assert (list(model.fusion_report), model.fusion_report.captures) == report


def test_compare_converting_variant_is_reverted():
    model, x = make_network(), make_images()
    before = get_state(model)
    with profile_kernels() as seen:
        compare_variant(convert, model, x)
    assert seen.prelu_count == seen.names.count("aten::prelu") > 0
    assert get_state(model) == before


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
def test_compare_wrapped_torchscript_model_is_unwrapped():
    model, x = (
        FunctionModel(lambda self, x: self.norm(x), norm=torch.jit.script(make_network())),
        make_images(),
    )
    wrapped = torch.compile(nn.DataParallel(model), backend="eager").cpu()
    before = get_state(model)
    result = compare(wrapped, x)
    assert result.conditions.startswith("FunctionModel") and result["fuse"].step is not None
    assert get_state(model) == before and model.norm.training


@dataclass(slots=True)
class Record:
    value: object
    extra: object = None

    def __call__(self):  # as a graph of PyTorch Geometric is
        return self.value


def test_compare_nested_and_keyword_inputs_are_copied():
    def function(self, batch, *, record, scale):
        x = batch["images"].pop() + torch.from_numpy(batch["array"]).add_(1)
        out = self.body(x.relu_()) * record.value.mul_(scale)
        return Record({"out": out, "argmax": out.argmax(1)}, [None, "text", 3, out[:0]])

    source = make_images().requires_grad_()
    batch = {"images": [source * 2], "array": numpy.zeros(1, "float32"), "lock": threading.Lock()}
    record = Record(torch.ones(()))
    measurements = compare(FunctionModel(function), batch, record=record, scale=2)["fuse"]
    assert (measurements.output_difference, measurements.gradient_difference) == (0, 0)
    assert (len(batch["images"]), batch["array"][0], record.value) == (1, 0, 1)
    assert source.grad is None


def test_compare_hugging_face_model_has_no_difference():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(16, (2, 4))
    inputs = {"input_ids": ids, "labels": ids}
    result = runner.run_comparison(model, (), inputs, {"other": lambda model: model}, 0, False)
    assert (result["other"].output_difference, result["other"].gradient_difference) == (0, 0)
    assert "evaluation mode" in result.conditions


def test_compare_incorrect_variant_reports_differences():
    def scale_output(model):
        def forward(x):
            out = model(x)
            return out * 1.25 + (out - out.detach()) * 0.75

        return forward

    measurements = compare_variant(scale_output, make_network(), make_images())["other"]
    assert measurements.output_difference == pytest.approx(0.25, rel=1e-4)
    assert measurements.gradient_difference == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize(
    ("actual", "expected", "difference"),
    [
        ([math.nan, math.inf, 3.0], [math.nan, math.inf, 2.0], 0.5),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([1.0, 1.0], [math.inf, 1.0], math.inf),
        ([0.0], [0.0], 0),
        ([1.0], [1.0, 1.0], math.inf),
        ([2**60 + 1, 0, 0, 0], [2**60, 0, 0, 0], 0.25),
        ([3j], [2j], 0.5),
    ],
)
def test_output_difference_special_values_match_expected(actual, expected, difference):
    outputs = ({"out": torch.tensor(values)} for values in (actual, expected))
    assert differences.compute_output_difference(*outputs) == difference


def test_gradient_difference_missing_gradient_counts_as_zeros():
    one, both = {"w": torch.tensor([4.0])}, {"w": torch.tensor([4.0]), "b": torch.tensor([1.0])}
    assert (
        differences.compute_gradient_difference(one, both)
        == differences.compute_gradient_difference(both, one)
        == 0.25
    )


def test_compare_non_finite_outputs_add_note():
    result = compare(FunctionModel(lambda self, x: self.body(x) / 0), make_images())
    assert result["fuse"].output_difference == 0
    assert "Eager's own outputs are not all finite." in result.notes


def test_compare_sparse_gradients_and_reentrant_checkpoint_have_no_difference():
    def function(self, ids):
        return checkpoint(self.body, self.table(ids).view(1, 3, 2, 2), use_reentrant=True)

    model = FunctionModel(function, table=nn.Embedding(5, 3, sparse=True, max_norm=0.1))
    before = get_state(model)
    assert compare(model, torch.arange(4))["fuse"].gradient_difference == 0
    assert get_state(model) == before


@pytest.mark.parametrize(
    ("build", "shape", "note"),
    [
        (nn.Tanh, (2, 3), "No step: no output needs a gradient."),
        (lambda: nn.Linear(3, 3).requires_grad_(False), (2, 3), "No step: no output needs"),
        (lambda: nn.BatchNorm1d(3), (1, 3), "No step: ValueError: Expected more than 1 value"),
    ],
)
def test_compare_without_training_step_measures_inference(build, shape, note):
    result = compare(build(), torch.randn(shape))
    assert result["fuse"].step is None and result["fuse"].inference is not None
    assert note in str(result) and "first call" in str(result)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compare_with_gradients_disabled_measures_only_inference(mode):
    model = make_network()
    with mode():
        result = compare(model, make_images())
    assert result["fuse"].step is None and result["fuse"].output_difference < 1e-5
    assert not result.notes and model.training
    model(make_images()).sum().backward()


def test_compare_under_autocast_casts_only_forward(device):
    seen = set()

    def function(self, x):
        self.body[0].weight.data.add_(1)
        out = self.body(x)
        seen.add(out.dtype)
        if out.requires_grad:
            out.register_hook(lambda _: seen.add(torch.is_autocast_enabled(device)))
        return out

    model, x = FunctionModel(function).to(device), make_images(device)
    with torch.autocast(device, torch.bfloat16):
        expected = model.body(x)
    with torch.autocast(device, torch.bfloat16):
        result = compare(model, x)
        assert torch.equal(model.body(x), expected)  # no stale cast stays in autocast's cache
    assert seen == {torch.bfloat16, torch.float32, False}
    assert "bfloat16 autocast" in result.conditions and "For scale" in result.notes[0]


def test_compare_unfused_prelu_prints_reason():
    model = FunctionModel(lambda self, x: x * self.body[0].bias[0], unused=nn.PReLU())
    assert "Fused 0 of 1 chains.\nunused: not called (" in str(compare(model, make_images()))


def test_compare_with_compile_adds_rows_and_notes_failures(monkeypatch):
    backends, compile = [], torch.compile

    def compile_without_inductor(function, backend="inductor"):
        backends.append(backend)
        if backend != "inductor":
            raise RuntimeError("no compiler\nhere")
        return compile(function, backend="aot_eager")

    monkeypatch.setattr(torch, "compile", compile_without_inductor)
    result = compare(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), torch.ones(2, 3), compile=True)
    assert list(result) == ["eager", "fuse", "compile", "backend"] and len(backends) == 4
    assert result["compile"].step is not None and result["backend"].step is None
    assert (result["compile"].output_difference, result["compile"].gradient_difference) == (0, None)
    assert "No step for backend: RuntimeError: no compiler." in result.notes
    assert "The compiled step is not compared" in str(result)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Makes compare treat the CPU as a GPU with the returned allocator state."""
    allocator, initialize = SimpleNamespace(peak=0, segments=[]), calls.ModelCaller.__init__

    def initialize_with_gpu(self, *arguments):
        initialize(self, *arguments)
        self.gpus = [0]

    monkeypatch.setattr(calls.ModelCaller, "__init__", initialize_with_gpu)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda gpu: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda gpu: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda gpu: allocator.peak)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: allocator.segments)
    return allocator


def test_compare_graph_recording_variants_count_their_own_pools(fake_gpu):
    recording_order = []

    def make_variant(pool_id, size):
        def transform(model):
            call_numbers = itertools.count(1)

            def forward(x):
                fake_gpu.peak = 1
                if next(call_numbers) == 5 and torch.is_grad_enabled():
                    recording_order.append(pool_id)
                    fake_gpu.peak = 50
                    fake_gpu.segments.append({"segment_pool_id": pool_id, "total_size": size})
                return model(x)

            return forward

        return transform

    fake_gpu.segments.append({"segment_pool_id": (0, 9), "total_size": 5000})
    variants = {
        "first": make_variant((1, 0), 100),
        "second": make_variant((0, 2), 300),
        "existing pool": make_variant((0, 9), 0),
        "default pool": make_variant((0, 0), 700),
    }
    result = runner.run_comparison(nn.Linear(3, 3), (torch.ones(3),), {}, variants, 0, False)
    assert [result[name].peak_memory for name in variants] == [101, 301, 50, 50]
    assert recording_order == [(0, 0), (0, 9), (0, 2), (1, 0)]


def test_compare_variant_failing_in_warmup_adds_note():
    def fail_on_second_call(model):
        forwards = iter([model])
        return lambda x: next(forwards)(x)

    result = compare_variant(fail_on_second_call, nn.Linear(3, 3), torch.ones(3))
    assert result["other"].step is None and result["eager"].step is not None
    assert result.notes[0].startswith("No step for other: StopIteration")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_compare_with_compile_on_gpu_measures_reduce_overhead():
    model = make_network(nn.Flatten(), nn.Linear(288, 4)).cuda()
    result = compare(model, make_images("cuda"), compile=True)
    assert list(result) == ["eager", "fuse", "compile", "backend", "reduce-overhead"]
    measurements = result["reduce-overhead"]
    assert not result.notes and None not in (measurements.step, measurements.inference)
    assert measurements.gradient_difference < 1e-2
    assert measurements.peak_memory >= 2**21  # the smallest segment of a pool
    torch.compiler.reset()


def test_reduce_overhead_variant_each_call_marks_a_new_step(monkeypatch):
    events = []
    monkeypatch.setattr(torch, "compile", lambda function, mode: events.append(mode) or function)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: events.append("mark"))
    forward = runner.VARIANTS["reduce-overhead"](events.append)
    forward("first")
    forward("second")
    assert events == ["reduce-overhead", "mark", "first", "mark", "second"]


def test_compare_invalid_arguments_raise_and_preserve_state():
    model, x = make_network(), torch.ones(1, 5, 8, 8)
    before, model_copy = get_state(model), copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        compare(model, x)
    assert get_state(model) == before
    with pytest.raises(TypeError, match="model is a str"):
        compare("model")
    with pytest.raises(ValueError, match="seconds is -1"):
        torch_paddle_ops.compare(model, x, seconds=-1)
    with pytest.raises(ValueError, match="weight is not initialized"):
        compare(nn.LazyLinear(2), x)
    with pytest.raises(ValueError, match="meta device"):
        compare(model_copy.to("meta"), x)


@pytest.fixture
def _process_group(tmp_path):
    """It must outlive DDP, which would join its threads while holding the GIL that they need."""
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    gc.collect()
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("_process_group")
def test_compare_distributed_model_restores_state_or_raises():
    model, x = FunctionModel(lambda self, x: self.body(x)), make_images()
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    wrapped(x).sum().backward()
    before, first_gradient = get_state(model), model.body[0].weight.grad.clone()
    assert compare(wrapped, x)["fuse"].gradient_difference == 0
    assert get_state(model) == before
    wrapped(x).sum().backward()
    assert_close(model.body[0].weight.grad, 2 * first_gradient)
    with pytest.raises(ValueError, match="1 communicates with other processes"):
        compare(nn.SyncBatchNorm.convert_sync_batchnorm(make_network()), x)


def test_measure_interleaved_slow_sampler_is_skipped(monkeypatch):
    timer, call_counts = SimpleNamespace(now=0.0), Counter()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: timer.now))

    def make_sampler(name, seconds):
        def sample():
            call_counts[name] += 1
            timer.now += seconds
            return seconds

        return sample

    times = {"fast": 0.25, "slow": 60.0}
    assert (
        timing.measure_interleaved({k: make_sampler(k, v) for k, v in times.items()}, 1.0) == times
    )
    assert call_counts == {"fast": 4, "slow": 1}
