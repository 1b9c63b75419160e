"""Determinism, threads, memory, streams and CUDA graphs."""

import copy
import gc
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.support.marks import needs_cuda
from tests.support.reference import ops
from tests.support.samples import SAMPLES, AllLayersModel, compute_output_and_gradients, run_model
from torch_paddle_ops import functional as F
from torch_paddle_ops import nn


def run_batch_norm(x, weight, bias, *optional_operands):
    return F.batch_norm_prelu(x, None, None, weight, bias, True, 0.1, 1e-5, *optional_operands)


def make_group_norm(groups):
    return lambda x, weight, bias, *optional_operands: F.group_norm_prelu(
        x, groups, weight, bias, 1e-5, *optional_operands
    )


INPUT_SHAPE = (64, 45, 28, 28)
CALLS = {
    "prelu all": (F.prelu, [INPUT_SHAPE, (1,)]),
    "prelu channel": (F.prelu, [INPUT_SHAPE, (45,)]),
    "prelu 7x7": (F.prelu, [(128, 256, 7, 7), (256,)]),
    "prelu last axis": (F.prelu, [(9000, 200), (200,)]),
    "prelu bias": (
        lambda x, a, b: ops.prelu(x, a, None, "NHWC", b),
        [(64, 28, 28, 45), (45,), (45,)],
    ),
    "prelu element": (F.prelu, [(256, 9, 31, 31), (9, 31, 31)]),
    **{
        f"{op.__name__} {name}": (op, [INPUT_SHAPE] * count + [shape])
        for op, count in ((F.lerp, 2), (F.pow, 1))
        for name, shape in {
            "one": (),
            "channel": (45, 1, 1),
            "last axis": (28,),
            "sample": (64, 1, 1, 1),
            "mask": (64, 1, 28, 28),
            "full": INPUT_SHAPE,
        }.items()
    },
    "lerp to a mean": (F.lerp, [INPUT_SHAPE, (45, 1, 1), ()]),
    "pow of one base": (F.pow, [(), INPUT_SHAPE]),
    "mean": (lambda x: F.mean(x, [2, 3]), [INPUT_SHAPE]),
    "batch norm": (run_batch_norm, [INPUT_SHAPE, (45,), (45,), (45,)]),
    "batch norm 7x7": (run_batch_norm, [(128, 256, 7, 7), (256,), (256,), (1,)]),
    "batch norm rank 2": (run_batch_norm, [(18000, 131), (131,), (131,), (131,), (18000, 131)]),
    "batch norm channels last": (
        lambda x, *vectors: run_batch_norm(x.permute(0, 3, 1, 2), *vectors).permute(0, 2, 3, 1),
        [(64, 28, 28, 45), (45,), (45,), (45,)],
    ),
    "one group": (make_group_norm(1), [(2, 45, 25001), (45,), (45,), (1,)]),
    "group norm": (make_group_norm(9), [INPUT_SHAPE, (45,), (45,), (45,), INPUT_SHAPE]),
    "instance norm": (make_group_norm(45), [INPUT_SHAPE, (45,), (45,), (45,)]),
    "group norm channels last": (
        lambda x, *vectors: make_group_norm(8)(x.permute(0, 3, 1, 2), *vectors).permute(0, 2, 3, 1),
        [(8, 64, 64, 64), (64,), (64,), (64,)],
    ),
}
each_call = pytest.mark.parametrize(("call", "shapes"), CALLS.values(), ids=CALLS)


def make_inputs(shapes, device, dtype=torch.float32):
    return [
        (torch.rand(shape, device=device) * 2 - 0.5).to(dtype).requires_grad_() for shape in shapes
    ]


def to_bytes(tensors):
    return [t.detach().cpu().numpy().tobytes() for t in tensors]


@pytest.mark.parametrize(
    ("call", "shapes"),
    [*CALLS.values(), (lambda x: F.max(x, -1), [INPUT_SHAPE])],
    ids=[*CALLS, "max"],
)
def test_op_with_any_thread_count_is_deterministic(call, shapes, device):
    inputs, thread_count = make_inputs(shapes, device), torch.get_num_threads()
    inputs = [t.detach().abs().requires_grad_() for t in inputs] if call is F.pow else inputs
    grad_output, results = torch.randn_like(call(*inputs)), []
    try:
        for count in 1, 2, 3, 7:
            torch.set_num_threads(count)
            torch.use_deterministic_algorithms(count == 3)  # which also fills new memory with NaN
            results.append(
                to_bytes([out := call(*inputs), *torch.autograd.grad(out, inputs, grad_output)])
            )
    finally:
        torch.set_num_threads(thread_count)
        torch.use_deterministic_algorithms(False)
    assert all(result == results[0] for result in results)


def measure_allocated_bytes(step, device):
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        step()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    return sum(
        max(0, event.nbytes())
        for event in profiler.profiler.kineto_results.events()
        if event.name() == "[memory]"
    )


@each_call
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_step_allocates_at_most_2_percent_beyond_results(dtype, call, shapes, device, request):
    inputs = make_inputs(shapes, device, dtype)
    grad_output = torch.randn_like(call(*inputs))
    result_bytes = grad_output.nbytes + sum(t.nbytes for t in inputs)
    extra_bytes = (
        measure_allocated_bytes(
            lambda: torch.autograd.grad(call(*inputs), inputs, grad_output), device
        )
        - result_bytes
    )
    # On a GPU, each block of a norm has partial results, regardless of the tensor's size.
    fixed_overhead = 2**21 if device == "cuda" and "norm" in request.node.name else 0
    assert 0 <= extra_bytes <= max(0.02 * result_bytes, fixed_overhead)


def test_max_allocates_only_small_tie_mask(device):
    x = torch.randn(INPUT_SHAPE, device=device, requires_grad=True)
    grad_output = torch.randn(INPUT_SHAPE[:-1], device=device)
    extra_bytes = (
        measure_allocated_bytes(lambda: torch.autograd.grad(F.max(x, -1), x, grad_output), device)
        - x.nbytes
        - grad_output.nbytes
    )
    assert 0 <= extra_bytes <= x.nbytes / 16


def test_backward_with_frozen_operand_allocates_no_gradient(device):
    x, alpha = (
        torch.randn(INPUT_SHAPE, device=device),
        torch.ones(45, device=device, requires_grad=True),
    )
    out = F.prelu(x, alpha)
    assert (
        measure_allocated_bytes(lambda: torch.autograd.grad(out, alpha, x), device) < x.nbytes / 50
    )


def test_ops_in_python_threads_match_serial_calls(device):
    def run_case(case):
        call, inputs = case
        return to_bytes(compute_output_and_gradients(call, inputs))

    cases = [(call, make_inputs(shapes, device)) for call, shapes in list(CALLS.values())[:8]] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_case, cases)) == list(map(run_case, cases))


def preprocess(batch):
    return F.mean(F.pow(F.prelu(batch[0], torch.tensor([-1.0])), 2.2), -1)


def test_ops_in_forked_data_loader_workers_match_parent():
    data = list(torch.randn(4, 2000, 50))
    expected = [preprocess([x]) for x in data]  # starts the thread pool before the fork
    loader = torch.utils.data.DataLoader(
        data, num_workers=2, collate_fn=preprocess, multiprocessing_context="fork", timeout=60
    )
    assert to_bytes(loader) == to_bytes(expected)


def get_resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def test_repeated_calls_leak_no_memory(request):
    """With --huge this makes over a million calls."""
    calls = [(sample.custom_op, sample.make_inputs("cpu")) for sample in SAMPLES.values()]

    def run(iteration_count):
        for _ in range(iteration_count):
            for call, inputs in calls:
                out = call(*inputs)
                torch.autograd.grad(out, inputs, out)
        return get_resident_bytes()

    before = run(200)
    assert run(60_000 if request.config.getoption("--huge") else 2000) - before < 2**20


@needs_cuda
def test_layers_in_cuda_graph_need_no_synchronization():
    model, x = AllLayersModel().cuda(), torch.randn(64, 3, 6, 6, device="cuda")
    side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        run_model(model, x)
    with torch.cuda.graph(graph, stream=side_stream):  # a synchronisation would fail the capture
        captured = run_model(model, x)
        ema = ops.lerp(x, x * 3, torch.tensor(0.5, dtype=torch.float64))
    x.normal_()
    graph.replay()
    torch.testing.assert_close((*captured, ema), (*run_model(model, x), x * 2))


@needs_cuda
@pytest.mark.parametrize("momentum", [0.1, None])
def test_norm_in_cuda_graph_updates_running_stats(momentum):
    layer = nn.NormPReLU(torch.nn.BatchNorm2d(45, momentum=momentum), torch.nn.PReLU(45)).cuda()
    x, graph = torch.randn(INPUT_SHAPE, device="cuda"), torch.cuda.CUDAGraph()
    reference_layer = copy.deepcopy(layer)
    run_model(copy.deepcopy(layer), x)
    with torch.cuda.graph(graph):
        captured = run_model(layer, x)
    for _ in range(3):
        x.normal_(1, 2)
        graph.replay()
        assert to_bytes(captured) == to_bytes(run_model(reference_layer, x))
        assert to_bytes(layer.buffers()) == to_bytes(reference_layer.buffers())


@needs_cuda
@each_call
def test_op_on_side_stream_uses_current_stream(call, shapes):
    inputs = make_inputs(shapes, "cuda")
    expected, delayed_inputs = (
        to_bytes(compute_output_and_gradients(call, inputs)),
        [torch.zeros_like(t) for t in inputs],
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)  # a kernel on another stream would read the zeros
        delayed_inputs = [
            t.copy_(source.detach()).requires_grad_()
            for t, source in zip(delayed_inputs, inputs, strict=True)
        ]
        assert to_bytes(compute_output_and_gradients(call, delayed_inputs)) == expected
