"""Measures one variant of one network, in a process of its own.

Variants cannot share a process: cuDNN's cached algorithms ignore a change of cudnn.benchmark,
Inductor's CUDA graphs free the cuBLAS workspace of other graphs, and reserved memory is global.
"""

import gc
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._functorch import config as autograd_config
from torch.profiler import ProfilerActivity, profile

from torch_paddle_ops.comparison import runner
from torch_paddle_ops.comparison.calls import get_graph_pool_bytes
from torch_paddle_ops.comparison.nesting import find_tensors
from torch_paddle_ops.comparison.timing import measure_interleaved, measure_median, measure_seconds

from ..common.precision import make_autocast
from ..common.results import Row
from .lock import DeviceLock
from .networks import Network
from .variants import COMPILED, Variant

TRANSFORMS = {name.replace(" ", "-"): transform for name, transform in runner.VARIANTS.items()}
TRANSFORMS["eager"] = lambda model: model
WARMUP_CALL_COUNTS = {"cuda": 12, "cpu": 2}
FULL_SPEED_TOLERANCE = 1.5  # a call is at full speed within this factor of the median
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Job(NamedTuple):
    name: str
    network: Network
    variant: Variant
    input_shapes: dict[str, tuple[int, ...]]  # for each mode to measure
    is_channels_last: bool
    device: str
    dtype: str
    seconds: float
    lock_path: Path
    should_profile: bool = False
    should_check: bool = False


def find_full_speed(warmup_seconds: list[float], median_seconds: float) -> tuple[int, float]:
    """Returns the count and total seconds of the calls up to the last slow one."""
    limit = FULL_SPEED_TOLERANCE * median_seconds
    count = max((n for n, seconds in enumerate(warmup_seconds, 1) if seconds > limit), default=0)
    return count, sum(warmup_seconds[:count], 0.0)


def _load_libraries(job: Job) -> None:
    """Loads cuDNN and cuBLAS before taking the lock. Their kernels here last microseconds."""
    x = torch.ones(1, 8, 8, 8, device=job.device, requires_grad=True)
    with make_autocast(job.device, job.dtype):
        out = torch.conv2d(x, x) @ x[..., :1, :]
    out.sum().backward()


def _prepare_model(job: Job, model: nn.Module, mode: str) -> Tensor:
    """Moves `model` to the job's device and memory format, and returns its input."""
    x = torch.rand(job.input_shapes[mode], device=job.device)
    model.to(job.device).train(mode == "step")
    for layer in model.modules() if len(x) == 1 else ():
        if isinstance(layer, nn.BatchNorm2d):  # one sample may have only one value per channel
            layer.eval()
    if not job.is_channels_last or x.dim() not in _CHANNELS_LAST:
        return x
    for parameter in model.parameters():
        if parameter.dim() == x.dim():
            parameter.data = parameter.data.to(memory_format=_CHANNELS_LAST[x.dim()])
    return x.to(memory_format=_CHANNELS_LAST[x.dim()])


def _make_sampler(
    job: Job, model: nn.Module, forward: runner.Forward, x: Tensor
) -> Callable[[], float]:
    """Returns a function that times one call: a training step, or inference under no_grad."""
    autocast, grad_outputs = make_autocast(job.device, job.dtype), []

    def run_call() -> None:
        with autocast:
            out = forward(x)
        if torch.is_grad_enabled():
            outputs = [tensor for tensor in find_tensors(out).values() if tensor.requires_grad]
            if not grad_outputs:
                grad_outputs.extend(torch.randn_like(t) / t.numel() ** 0.25 for t in outputs)
            torch.autograd.backward(outputs, grad_outputs)

    def measure_call() -> float:
        model.zero_grad()  # reduce-overhead overwrites the previous call's gradients
        return measure_seconds(run_call, [x.device])

    return measure_call


def _profile_kernels(measure_call: Callable[[], float], is_cuda: bool) -> list[Any]:
    """Returns the milliseconds, count and name of the slowest GPU kernels or CPU operators."""
    with profile(activities=[ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU]) as events:
        measure_call()
    field = "self_device_time_total" if is_cuda else "self_cpu_time_total"
    kernels = [(getattr(e, field) / 1e3, e.count, e.key) for e in events.key_averages()]
    return sorted(kernels, reverse=True)[:25]


def _compute_float64_difference(job: Job) -> float:
    model = job.network.build().to(job.device, torch.float64)
    x = torch.rand(2, *job.network.cpu_input[1:], device=job.device, dtype=torch.float64)
    variants = {"fuse": TRANSFORMS["fuse"]}
    fused = runner.run_comparison(model, (x,), {}, variants, 0, progress=False)["fuse"]
    return max(fused.output_difference, fused.gradient_difference)


def _measure_mode(job: Job, model: nn.Module, mode: str, lock: DeviceLock) -> Row:
    is_cuda, x = job.device == "cuda", _prepare_model(job, model, mode)
    if is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    gpus = [x.device] if is_cuda else []
    initial_pool_bytes = get_graph_pool_bytes(gpus)
    start = time.perf_counter()
    measure_call = _make_sampler(job, model, TRANSFORMS[job.variant.name](model), x)
    setup_seconds, warmup_seconds = time.perf_counter() - start, []
    for _ in range(WARMUP_CALL_COUNTS[job.device]):
        previous_wait_seconds = lock.wait_seconds
        warmup_seconds.append(measure_call() - (lock.wait_seconds - previous_wait_seconds))
    warmup_seconds[0] += setup_seconds
    samplers = {mode: partial(measure_median, measure_call, job.seconds)}
    seconds = measure_interleaved(samplers, job.seconds, min_round_count=3)[mode]
    result = {"milliseconds": seconds * 1e3, "first_call_seconds": warmup_seconds[0]}
    result["slow_call_count"], result["slow_call_seconds"] = find_full_speed(
        warmup_seconds, seconds
    )
    result["warmup_seconds"] = warmup_seconds
    if is_cuda:
        result["peak_reserved_gib"] = torch.cuda.max_memory_reserved() / 2**30
        result["graph_pool_gib"] = (get_graph_pool_bytes(gpus) - initial_pool_bytes).total() / 2**30
    if report := list(vars(model).get("fusion_report", ())):
        result["fused_chains"] = [sum(record.has_kernel for record in report), len(report)]
        result["reasons"] = sorted({record.reason for record in report} - {""})
    if job.should_profile and mode == "step":
        result["kernels"] = _profile_kernels(measure_call, is_cuda)
    if job.should_check and mode == "step" and job.variant.name == "fuse":
        result["float64_difference"] = _compute_float64_difference(job)
    return result


def measure_job(job: Job) -> Iterator[tuple[str, Row]]:
    """Yields each mode with its measurements, or with its error."""
    torch.manual_seed(0)
    if job.device == "cuda":
        torch.set_num_threads(1)
        _load_libraries(job)
    torch.backends.cudnn.benchmark = job.variant.uses_cudnn_benchmark
    # Otherwise each process would hold its activations while it compiles backward.
    autograd_config.force_non_lazy_backward_lowering = True
    TRANSFORMS[job.variant.name](nn.Identity())  # imports the compiler before taking the lock
    gc.freeze()  # or the collection before each release would scan all modules, under the lock
    lock = DeviceLock(job.lock_path, job.device)
    for mode in job.input_shapes:
        models = [job.network.build()]
        try:
            with lock.hold(job.variant.name in COMPILED), torch.set_grad_enabled(mode == "step"):
                # Popped, so that the model and its CUDA graphs are freed before the lock is.
                result = _measure_mode(job, models.pop(), mode, lock)
        except Exception as error:  # the other mode may still work
            traceback.print_exc()
            result = {"error": runner.summarize_error(error)[:300]}
        yield mode, result
