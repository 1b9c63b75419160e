"""Times one Case for every variant, and for the roofline."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from torch_paddle_ops.comparison.timing import measure_interleaved, measure_seconds

from . import implementations
from .cases import REDUCTIONS, Case

Steps = list[Callable[[], Any]]
# From this element count, a case is bound by memory or arithmetic and not by call overhead.
MIN_LARGE_NUMEL = {"cpu": 2**20, "cuda": 2**24}
# For each variant of each case.
TIME_BUDGET_SECONDS = {"cpu": 0.5, "cuda": 0.1}


@cache
def _get_capture_resources() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream, and a graph that keeps one memory pool alive for all the others."""
    side_stream, pool_owner = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(pool_owner, stream=side_stream):
        torch.ones(1, device="cuda")
    return side_stream, pool_owner


def release_cached_memory(device: str) -> None:
    if device == "cuda" and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] / 2:
        _get_capture_resources.cache_clear()
        _get_capture_resources()  # which empties the allocator's cache
        time.sleep(0.3)  # for a while after memory is freed, kernels run about 15% slower


def measure_device_seconds(steps: Steps) -> float:
    """The GPU's time for a step, from replays of a CUDA graph."""
    (side_stream, pool_owner), graph = _get_capture_resources(), torch.cuda.CUDAGraph()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        steps[0]()
        side_stream.synchronize()
        graph.capture_begin(pool_owner.pool())
        # All are kept, so that none is written to a cached address.
        results = [step() for step in steps]
        graph.capture_end()

    def measure_sample() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(results)

    return measure_interleaved({"graph": measure_sample}, TIME_BUDGET_SECONDS["cuda"])["graph"]


def _make_wall_sampler(steps: Steps, device: str) -> Callable[[], float]:
    devices, step_cycle = [torch.device(device)], cycle(steps)

    def measure_mean(count: int) -> float:
        def run_steps() -> None:
            for step in selected_steps:
                step()

        selected_steps = [next(step_cycle) for _ in range(count)]
        return measure_seconds(run_steps, devices) / count

    measure_mean(1)  # which may compile
    step_seconds = measure_mean(1)
    if (
        step_seconds * len(steps) > TIME_BUDGET_SECONDS[device]
    ):  # the caches hardly matter to so slow a step
        return partial(measure_mean, 1)

    def measure_sample() -> float:
        measure_mean(len(steps))  # evicts the previous variant's data from the caches
        return measure_mean(len(steps) * max(1, round(4e-3 / (step_seconds * len(steps)))))

    return measure_sample


def measure_wall_seconds(variant_steps: dict[str, Steps], device: str) -> dict[str, float]:
    """Returns each variant's median, over as many rounds as fit TIME_BUDGET_SECONDS."""
    samplers = {name: _make_wall_sampler(steps, device) for name, steps in variant_steps.items()}
    return measure_interleaved(samplers, TIME_BUDGET_SECONDS[device])


def get_min_traffic_bytes(
    case: Case, operands: list[Tensor], out: Tensor, is_training: bool
) -> int:
    """Each pass reads what it needs once, and writes its results once."""
    input_bytes = sum(t.nbytes for t in operands)
    if not is_training:
        return input_bytes + out.nbytes
    saved_bytes = 0 if case.op in ("sum", "mean") else input_bytes
    if case.op == "lerp" and (case.is_frozen or len(operands) == 2):
        saved_bytes = sum(t.nbytes for t in operands[2:])
    return (
        input_bytes
        + 2 * out.nbytes
        + saved_bytes
        + sum(t.nbytes for t in operands if t.requires_grad)
    )


def _run_step(
    op: Callable[..., Tensor], args: list[Tensor], grad_inputs: list[Tensor], grad_output: Tensor
) -> Any:
    out = op(*args)
    # A sum's gradient may be a broadcast view, so every variant materializes it.
    return out.detach(), [
        grad.contiguous() if 0 in grad.stride() else grad
        for grad in torch.autograd.grad(out, grad_inputs, grad_output)
    ]


def _check_output(case: Case, operands: list[Tensor], expected: Tensor) -> None:
    actual, expected = implementations.make_custom_op(case)(*operands).flatten(), expected.flatten()
    tolerance = 8 * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    for part in slice(None, 2**16), slice(-(2**16), None):
        if (
            not (actual[part].double() - expected[part].double()).norm()
            <= tolerance * expected[part].double().norm()
        ):
            raise SystemExit(f"wrong result for {case}")


def get_operand_set_count(case: Case, device: str) -> int:
    """More than one where a large case would otherwise run from the cache."""
    may_fit_cache = case.numel * getattr(torch, case.dtype).itemsize < 2**28
    return 4 if case.numel >= MIN_LARGE_NUMEL[device] and may_fit_cache else 1


def measure_variants(
    case: Case, device: str, is_training: bool, variant_steps: dict[str, Steps], roofline_bytes: int
) -> dict[str, Any]:
    """Times the variants and, for a large case, a kernel that moves `roofline_bytes`."""
    is_large = case.numel >= MIN_LARGE_NUMEL[device]
    if is_large:
        element_count = -(-roofline_bytes // 512) * 64
        buffers = [torch.rand(2, element_count, device=device) for _ in variant_steps["custom_op"]]
        variant_steps["roofline"] = [
            partial(torch.neg, source, out=target) for source, target in buffers
        ]
    with torch.set_grad_enabled(is_training):
        if is_large and device == "cuda":
            seconds = {name: measure_device_seconds(steps) for name, steps in variant_steps.items()}
        else:
            seconds = measure_wall_seconds(variant_steps, device)
    return asdict(case) | {
        "is_training": is_training,
        "is_large": is_large,
        "is_dense": case.is_dense,
        "seconds": seconds,
    }


def compile_case(case: Case, device: str, is_training: bool) -> None:
    """Leaves the case's compiled code in torch.compile's cache on disk."""
    torch.compiler.reset()
    operands = case.make_operands(device, is_training)
    with torch.set_grad_enabled(is_training):
        out = torch.compile(implementations.make_eager_op(case), dynamic=False)(*operands)
    if is_training:
        out.backward(case.make_grad_output(out))


def measure_case(
    case: Case, device: str, is_training: bool, baselines: list[str]
) -> dict[str, Any]:
    """The case's fields, and the seconds that each variant takes."""
    release_cached_memory(device)
    operand_sets = [
        case.make_operands(device, is_training) for _ in range(get_operand_set_count(case, device))
    ]
    has_layer = case.interface == "layer" and (case.op == "prelu" or case.parameter in (None, ()))
    if has_layer and case.op not in REDUCTIONS:
        for operands in operand_sets:
            operands[-1] = torch.nn.Parameter(operands[-1], operands[-1].requires_grad)
    with torch.no_grad():
        out = implementations.make_eager_op(case)(*operand_sets[0])
        _check_output(case, operand_sets[0], out)
    grad_outputs = [case.make_grad_output(out) if is_training else None for _ in operand_sets]
    roofline_bytes = get_min_traffic_bytes(case, operand_sets[0], out, is_training)
    del out

    ops = {
        "custom_op": implementations.make_custom_op(case),
        "eager": implementations.make_eager_op(case),
    }
    if "compile" in baselines:
        torch.compiler.reset()
        ops["compile"] = torch.compile(implementations.make_eager_op(case), dynamic=False)
    variant_steps: dict[str, Steps] = {name: [] for name in ops}
    for operands, grad_output in zip(operand_sets, grad_outputs, strict=True):
        layers = implementations.make_layers(case, operands) if has_layer else {}
        for name, op in ops.items():
            args = operands[:-1] if name in layers and case.op not in REDUCTIONS else operands
            call, grad_inputs = layers.get(name, op), [t for t in operands if t.requires_grad]
            variant_steps[name].append(
                partial(_run_step, call, args, grad_inputs, grad_output)
                if is_training
                else partial(call, *args)
            )
    return measure_variants(case, device, is_training, variant_steps, roofline_bytes)
