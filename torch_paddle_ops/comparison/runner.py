"""Runs each variant of a model, first to compare its results and then to time it."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from .._compat.core import CALL_SLOT, unwrap_model
from ..backend import compile_graph
from ..fusion import fuse, unfuse
from .attributes import AttributeSnapshot
from .calls import CallResult, Forward, ModelCaller, NoGradientError, get_graph_pool_bytes
from .differences import (
    Tensors,
    compute_gradient_difference,
    compute_output_difference,
    copy_to_host,
)
from .results import Comparison, Measurements
from .snapshot import Snapshot
from .timing import measure_interleaved, measure_median

Variant = Callable[[nn.Module], Forward]  # it may change the model
WARMUP_CALL_COUNT = 6  # after the first call on a GPU, enough for CUDA graphs to be recorded
_function_ids = itertools.count()


def compile_model(model: nn.Module, **options: Any) -> Forward:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    # A separate code object does not count towards the recompile limit of the model's `forward`.
    forward.__code__ = forward.__code__.replace(co_name=f"compared_{next(_function_ids)}")
    return torch.compile(forward, **options)


def compile_with_cuda_graphs(model: nn.Module) -> Forward:
    compiled = compile_model(model, mode="reduce-overhead")

    def forward(*args: Any, **kwargs: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # releases the previous call's outputs
        return compiled(*args, **kwargs)

    return forward


VARIANTS: dict[str, Variant] = {
    "fuse": fuse,
    "fuse in place": partial(fuse, inplace=True),
    "compile": compile_model,
    "backend": partial(compile_model, backend=compile_graph),
    "reduce-overhead": compile_with_cuda_graphs,
}


def summarize_error(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return line if isinstance(error, NoGradientError) else f"{type(error).__name__}: {line}"


def _get_autocast_dtypes(devices: set[torch.device]) -> set[torch.dtype]:
    return {torch.get_autocast_dtype(d.type) for d in devices if torch.is_autocast_enabled(d.type)}


def _describe_conditions(model: nn.Module, devices: set[torch.device]) -> str:
    gpus = sorted(torch.cuda.get_device_name(d) for d in devices if d.type == "cuda")
    thread_count = torch.get_num_threads()
    cpu = f"CPU, {thread_count} thread{'s' * (thread_count > 1)}"
    parts = [type(model).__name__, *(gpus or [cpu])]
    parts += (f"{dtype} autocast".removeprefix("torch.") for dtype in _get_autocast_dtypes(devices))
    parts += ["evaluation mode"] * (not model.training)
    return ", ".join((*parts, f"torch {torch.__version__}"))


class ModeBenchmark:
    """Measures all variants in one mode: training step or inference."""

    def __init__(self, runner: "ComparisonRunner", is_training: bool) -> None:
        self.runner, self.result, self.is_training = runner, runner.result, is_training
        self.caller, self.add_note = runner.caller, runner.add_note
        self.mode = "step" if is_training else "inference"
        self.variants: dict[str, tuple[Forward, AttributeSnapshot]] = {}
        self.pool_bytes = get_graph_pool_bytes(runner.caller.gpus)
        self.outputs: Tensors = {}
        self.gradients: Tensors = {}
        self.is_random = False

    def run_first_call(self, variant: Variant) -> tuple[Forward, CallResult]:
        """Restores and unfuses the model, applies `variant`, and calls the result once."""
        model = self.runner.model
        self.runner.snapshot.restore()
        self.runner.snapshot.isolate_graphs()
        unfuse(model)
        vars(model).pop(CALL_SLOT, None)
        if not self.is_training:
            model.eval()
        start = time.perf_counter()
        forward = variant(model)
        setup_seconds = time.perf_counter() - start
        call = self.caller(forward, self.is_training, is_first=True)
        return forward, call._replace(seconds=setup_seconds + call.seconds)

    def _store_expected(self, call: CallResult) -> None:
        self.is_random = self.runner.snapshot.random.has_torch_state_changed()
        self.outputs, self.gradients = copy_to_host(call.outputs), copy_to_host(call.gradients)
        for description, tensors in ("outputs", self.outputs), ("gradients", self.gradients):
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                self.add_note(f"Eager's own {description} are not all finite.")

    def _compute_differences(self, call: CallResult) -> tuple[float | None, float | None]:
        outputs = compute_output_difference(call.outputs, self.outputs)
        return outputs, compute_gradient_difference(call.gradients, self.gradients)

    def _record_first_call(self, name: str, forward: Forward, call: CallResult) -> None:
        measurements = self.result[name]
        measurements.first_step = measurements.first_step or call.seconds
        if name == "eager":
            self._store_expected(call)
        elif self.is_random and forward is not self.runner.model:
            self.add_note(f"The compiled {self.mode} is not compared: its random numbers differ.")
        else:
            outputs, gradients = self._compute_differences(call)
            if outputs is not None:
                measurements.output_difference = max(outputs, measurements.output_difference or 0.0)
            if self.is_training:
                measurements.gradient_difference = gradients

    def add_variant(self, name: str, variant: Variant) -> None:
        self.runner.show_progress(f"{name}, first {self.mode}")
        forward, call = self.run_first_call(variant)
        self._record_first_call(name, forward, call)
        self.variants[name] = forward, AttributeSnapshot(self.runner.model)

    def warm_up(self, name: str) -> None:
        """A later call may compile again, if the first one filled a cache, or record a graph."""
        forward, attributes = self.variants.pop(name)  # a variant that raises is not timed
        attributes.restore()
        call_count = WARMUP_CALL_COUNT if self.caller.gpus else 1
        peaks = [self.caller(forward, self.is_training).peak_bytes for _ in range(call_count)]
        previous_pools, self.pool_bytes = self.pool_bytes, get_graph_pool_bytes(self.caller.gpus)
        if self.caller.gpus and (self.is_training or self.result["eager"].step is None):
            # A recording into an existing pool shows only in the peak of the call that records.
            graph_bytes = (self.pool_bytes - previous_pools).total()
            self.result[name].peak_memory = max(*peaks, peaks[-1] + graph_bytes)
        self.variants[name] = forward, AttributeSnapshot(self.runner.model)
        report = vars(self.runner.model).get("fusion_report")
        if report is not None and not self.result.fusion_report.counts:
            self.result.fusion_report = report.take_snapshot()

    def measure_autocast_error(self) -> None:
        """Notes the error of half precision itself, as a scale for the variants' differences."""
        self.runner.show_progress("eager, without autocast")
        with self.caller.disable_autocast():
            _, call = self.run_first_call(lambda model: model)
            outputs, gradients = self._compute_differences(call)
        if outputs is not None:
            suffix = "" if gradients is None else f" and its gradients by {gradients:.1e}"
            self.add_note(f"For scale, autocast moves eager's outputs by {outputs:.1e}{suffix}.")

    def _measure_round(self, name: str, seconds: float) -> float:
        forward, attributes = self.variants[name]
        attributes.restore()
        call = partial(self.caller, forward, self.is_training)
        return measure_median(lambda: call().seconds, seconds)

    def measure_times(self, seconds: float) -> None:
        self.runner.show_progress(f"timing {self.mode}")
        samplers = {name: partial(self._measure_round, name, seconds) for name in self.variants}
        for name, median in measure_interleaved(samplers, seconds, min_round_count=3).items():
            setattr(self.result[name], self.mode, median)


class ComparisonRunner:
    def __init__(self, model: nn.Module, inputs: Any, names: list[str], progress: bool) -> None:
        self.model, self.progress = model, progress
        self.snapshot = Snapshot(model, inputs)
        self.caller = ModelCaller(model, inputs, self.snapshot)
        measurements = {name: Measurements() for name in ("eager", *names)}
        self.result = Comparison(measurements, _describe_conditions(model, self.caller.devices))

    def show_progress(self, stage: str) -> None:
        if self.progress:
            line = f"compare: {stage}" if stage else ""
            print(f"\r{line:48}", end="" if stage else "\r", file=sys.stderr, flush=True)

    def add_note(self, text: str) -> None:
        if text not in self.result.notes:
            self.result.notes.append(text)

    @contextmanager
    def record_failure(self, description: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the other measurements remain valid
            self.add_note(f"No {description}: {summarize_error(error)}.")

    def run_mode(self, variants: dict[str, Variant], is_training: bool, seconds: float) -> None:
        benchmark = ModeBenchmark(self, is_training)
        is_first = self.result["eager"].step is None
        try:
            benchmark.add_variant("eager", lambda model: model)
        except Exception as error:
            if is_first and not is_training:  # the model does not run at all
                raise
            self.add_note(f"No {benchmark.mode}: {summarize_error(error)}.")
            return
        if is_first and _get_autocast_dtypes(self.caller.devices):
            with self.record_failure("call without autocast, to give the differences a scale"):
                benchmark.measure_autocast_error()
        for name, variant in variants.items():
            with self.record_failure(f"{benchmark.mode} for {name}"):
                benchmark.add_variant(name, variant)
        # In reverse, so that reduce-overhead records first: it frees cuBLAS's workspace, whose
        # address an earlier CUDA graph would still use.
        for name in reversed(list(benchmark.variants)):
            with self.record_failure(f"{benchmark.mode} for {name}"):
                benchmark.warm_up(name)
        benchmark.measure_times(seconds)


def _check_model(model: nn.Module) -> None:
    for name, tensor in *model.named_parameters(), *model.named_buffers():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"compare: {name} is not initialized yet; call the model once first")
    if {parameter.device.type for parameter in model.parameters()} == {"meta"}:
        raise ValueError("compare: the model is on the meta device; expected a CPU or a GPU")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

        # Each process would make a different number of calls, so collectives would deadlock.
        for name, module in model.named_modules():
            if isinstance(module, nn.SyncBatchNorm | FSDPModule | FullyShardedDataParallel):
                raise ValueError(
                    f"compare: {name or 'the model'} communicates with other processes; "
                    "compare the model before it is sharded or its norms are synchronized"
                )


def run_comparison(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    variants: dict[str, Variant],
    seconds: float,
    progress: bool,
) -> Comparison:
    """`compare`, for any variants beside eager."""
    model = unwrap_model(model)
    _check_model(model)
    runner = ComparisonRunner(model, (args, kwargs), list(variants), progress)
    try:
        for is_training in (True, False) if torch.is_grad_enabled() else (False,):
            runner.run_mode(variants, is_training, seconds)
    finally:
        try:
            runner.snapshot.restore()
        except KeyboardInterrupt:
            runner.snapshot.restore()
            raise
        runner.show_progress("")
    return runner.result
