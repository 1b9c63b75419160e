"""Decides how each call of a module runs: as a captured graph, or as its eager forward."""

import sys
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._compat.core import CALL_SLOT, get_children, has_hooks, is_compile_tracing
from .._compat.module_calls import (
    MODULE_CALL,
    call_unfused,
    call_with_hooks,
    get_compiler_callback,
    get_saved_tensor_hooks,
    is_default_device_only_mode,
    is_mode_or_tracer_active,
    needs_module_call_impl,
    skip_frame_compilation,
    suspend_top_mode,
    wraps_compiled_code,
)
from ..nn import PReLU
from .call_slot import FusedCallBase
from .checkpoints import replay_decision_on_recompute
from .errors import UnsupportedGraphError, logger
from .graph_cache import CacheEntry, GraphCache, run_eager_forward
from .replay.eligibility import ReplayableGraph
from .replay.policy import ReplayPolicy
from .report import FusionReport, ReplayRecord, join_names

Runner = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]

# The layers that are worth a capture even alone.
FUSABLE_LAYERS = (
    *(nn.PReLU, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.SyncBatchNorm),
)
# For each call key. Sizes take up to five: static, and then one more dynamic axis each time.
RECOMPILE_LIMIT = 8
MAX_FAILURE_COUNT = 2  # the first may be a forward that fills a cache once
MAX_INVALID_CALLS = 4  # after these, a call is traced only once it has run unfused without error


def _run_segments(
    segments: list[Callable[[Any], Any]], module: nn.Module, args: Any, kwargs: Any
) -> Any:
    if len(args) != 1 or kwargs:
        return module.forward(*args, **kwargs)
    (value,) = args
    for segment in segments:
        value = segment(value)
    return value


def _is_builtin_layer(module: nn.Module) -> bool:
    is_builtin = type(module).__module__.startswith(("torch.nn.modules.", "torch_paddle_ops."))
    return (is_builtin or isinstance(module, nn.PReLU)) and not get_children(module)


def _is_compiled(module: nn.Module) -> bool:
    call = module.__dict__.get(CALL_SLOT)
    return wraps_compiled_code(module) or not (call is None or isinstance(call, FusedCall))


def _get_unsupported_reason(module: nn.Module) -> str | None:
    if has_hooks(module):
        return "has a hook"
    if _is_compiled(module):
        return "is compiled"
    if isinstance(module, PReLU) and module.inplace:
        return "works in place by itself"  # which a trace shows as two copies
    return None


def _can_join_segment(module: nn.Module) -> bool:
    return module is not None and _is_builtin_layer(module) and not _get_unsupported_reason(module)


def _find_submodule(module: Any, name: str) -> nn.Module | None:
    for step in name.split("."):
        module = None if module is None else get_children(module).get(step)
    return module


def get_structure_key(module: nn.Module) -> tuple[Any, ...]:
    """Modules with the same key are likely to pass each other's guards."""
    submodules = ((name, type(submodule)) for name, submodule in module.named_modules())
    return *submodules, *(None if nn.parameter.is_lazy(p) else p.shape for p in module.parameters())


def _get_call_key(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls with different keys do not share their failures, or their recompile limit."""
    modes = module.training, torch.is_grad_enabled(), type(module.__dict__.get("forward"))
    tensors = ((x.dtype, x.is_inference()) for x in args if type(x) is torch.Tensor)
    return *modes, *kwargs, *map(type, args), *tensors


def _get_argument_shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    tensors = (x for x in (*args, *kwargs.values()) if type(x) is torch.Tensor and not x.is_nested)
    return tuple(x.shape for x in tensors)


class ModelState(NamedTuple):
    """What the FusedCalls of one model share."""

    report: FusionReport
    inplace: bool
    replay_policy: ReplayPolicy | None
    caches: dict[Any, GraphCache]  # by structure key


class FusedCall(FusedCallBase):
    """Occupies a module's call slot. Each call uses a cache entry whose guards pass, or a new one.

    If there is none, the eager forward runs, and calls its submodules' FusedCalls.
    """

    def __init__(self, module: nn.Module, name: str, model: ModelState) -> None:
        self.module = weakref.ref(module)  # so that `del model` frees its memory at once
        self.name, self.display_name = name, name or "the model"
        self.key = name  # in the report; a segment of a Sequential has its own
        self.model, self.report = model, model.report
        self.cache: GraphCache | None = None
        self.entries: list[CacheEntry] = []
        self.invalid_calls: set[Hashable] = set()  # for which the trace and the module both raised
        self.compile_counts: Counter[Hashable] = Counter()
        self.unsupported_submodule = ""  # the one that last prevented a capture
        self.sequential_segments: dict[str, tuple[nn.Sequential, FusedCall]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for the modules that copy their whole __dict__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if is_dynamo_compiling():
            return call_unfused(module, args, kwargs)
        # A DataParallel replica has a copy of the module's __dict__, and so this object too.
        caller = sys._getframe(1)
        called = caller.f_locals["self"] if caller.f_code is MODULE_CALL else module
        if called is not module or get_compiler_callback() is not None:
            return called._call_impl(*args, **kwargs)
        if replay_decision_on_recompute(self, needs_module_call_impl, module):
            self.report.record_result(
                self.key, self.name, "a backward or global hook, or a tracer, is active"
            )
            return call_unfused(module, args, kwargs)
        if has_hooks(module):
            return call_with_hooks(module, self.forward, args, kwargs)
        return self.forward(module, args, kwargs)

    def forward(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_saved_tensor_hooks(True) is not None or is_mode_or_tracer_active():
            runner = replay_decision_on_recompute(self, self._select_runner, module, args, kwargs)
            return runner(module, args, kwargs)
        policy = self.model.replay_policy
        early_launch = policy and policy.launch_early(self.key, args)
        for entry in self.entries:  # the usual path, which walks the module only once
            if not entry.has_default_device and (
                values := entry.check_guards(module, args, kwargs)
            ):
                self.report.record_result(self.key, self.name, entry.report)
                return self._run_entry(entry, values, args, early_launch)
        return self._handle_cache_miss(module, args, kwargs, False)(module, args, kwargs)

    def _run_entry(
        self, entry: CacheEntry, values: Any, args: Any = (), early_launch: Any = None
    ) -> Any:
        policy, graph, (inputs, objects) = self.model.replay_policy, entry.replayable, values
        if policy and isinstance(graph, ReplayableGraph):
            outputs = policy.run_graph(self.key, graph, inputs, args, early_launch)
            return entry.build_result(outputs, objects)
        if policy and isinstance(graph, str):
            self.report.replays[self.key] = ReplayRecord(False, graph)
        return entry.build_result(entry.run_graph(*inputs), objects)

    def _load_and_run_entry(self, entry: CacheEntry, *call: Any) -> Any:
        with suspend_top_mode() if entry.has_default_device else nullcontext():
            return self._run_entry(entry, entry.load_values(*call))

    def _select_runner(
        self, module: nn.Module, args: Any, kwargs: Any, default_device: bool = False
    ) -> Runner:
        if is_mode_or_tracer_active():
            if not default_device and is_default_device_only_mode():
                with suspend_top_mode():  # a graph that makes no tensor does not need it
                    return self._select_runner(module, args, kwargs, True)
            self.report.record_result(self.key, self.name, "a mode, transform or tracer is active")
            return run_eager_forward
        candidates = (each for each in self.entries if each.has_default_device is default_device)
        if entry := next((e for e in candidates if e.check_guards(module, args, kwargs)), None):
            return self._use_entry(entry)
        return self._handle_cache_miss(module, args, kwargs, default_device)

    def _use_entry(self, entry: CacheEntry) -> Runner:
        self.report.record_result(self.key, self.name, entry.report)
        return partial(self._load_and_run_entry, entry)

    def _fall_back(self, module: nn.Module, reason: str) -> Runner:
        self.report.record_result(self.key, self.name, reason)
        is_sequence = (
            type(module).forward is nn.Sequential.forward
            and type(module).__iter__ is nn.Sequential.__iter__  # type: ignore[attr-defined]
            and "forward" not in module.__dict__
        )
        if is_sequence and self.key == self.name:
            return partial(_run_segments, list(self._split_sequential(module)))
        return run_eager_forward

    def _find_unsupported_submodule(self, submodules: Iterable[tuple[str, Any]]) -> str | None:
        for name, submodule in submodules:
            if name and submodule is not None and (reason := _get_unsupported_reason(submodule)):
                self.unsupported_submodule = name
                return f"{join_names(self.name, name)} {reason}"
        return None

    def _handle_cache_miss(
        self, module: nn.Module, args: Any, kwargs: Any, default_device: bool
    ) -> Runner:
        if reason := self._find_unsupported_submodule(
            [(self.unsupported_submodule, _find_submodule(module, self.unsupported_submodule))]
        ):
            return self._fall_back(module, reason)
        if self.cache is None:
            cuda_graphs = self.model.replay_policy is not None
            new_cache = GraphCache(self.model.inplace, cuda_graphs, is_submodule=bool(self.key))
            self.cache = self.model.caches.setdefault(get_structure_key(module), new_cache)
        cache, call_key = self.cache, _get_call_key(module, args, kwargs)
        if len(failures := cache.failures.get(call_key, [])) >= MAX_FAILURE_COUNT:
            return self._fall_back(module, f"{self.display_name} {failures[-1]}")
        if self.compile_counts[call_key] >= RECOMPILE_LIMIT:
            return self._fall_back(module, f"{self.display_name} needs a new capture too often")
        if reason := self._find_unsupported_submodule(module.named_modules()):
            return self._fall_back(module, reason)
        candidates = (each for each in cache.entries if each.has_default_device is default_device)
        if entry := next((e for e in candidates if e.check_guards(module, args, kwargs)), None):
            return self._use_entry(self._add_entry(entry, call_key))
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return self._fall_back(module, "a CUDA graph was recorded without a warm-up")
        if is_compile_tracing():  # this thread holds the lock that the capture thread needs
            return self._fall_back(module, "torch.compile is active")
        signature = call_key, _get_argument_shapes(args, kwargs)
        capture = partial(self._capture, cache, call_key, default_device)
        is_deferred = (
            signature in self.invalid_calls or len(self.invalid_calls) >= MAX_INVALID_CALLS
        )
        captured = (
            "has raised for other arguments" if is_deferred else capture(module, args, kwargs)
        )
        if isinstance(captured, CacheEntry):
            return self._use_entry(captured)
        fallback = self._fall_back(module, f"{self.display_name} {captured}")

        def fall_back(*call: Any) -> Any:
            if not is_deferred:
                self.invalid_calls.add(signature)
            result = fallback(*call)  # if this raises, the arguments were at fault
            self.invalid_calls.discard(signature)
            if isinstance(reason := capture(*call) if is_deferred else captured, str):
                cache.failures.setdefault(call_key, []).append(reason)
            return result

        return fall_back

    def _capture(
        self, cache: GraphCache, call_key: Hashable, default_device: bool, *call: Any
    ) -> CacheEntry | str:
        """Returns the new entry, or else the reason why there is none."""
        module, args, kwargs = call
        self.report.captures += 1
        captured = cache.capture(module, args, kwargs, default_device)
        if isinstance(captured, CacheEntry):
            return self._add_entry(captured, call_key)
        if isinstance(captured, UnsupportedGraphError):
            logger.debug("%s %s", self.display_name, captured)
            return str(captured)
        self.report.warn_once(captured)
        return f"met an internal error: {captured!r}"

    def _add_entry(self, entry: CacheEntry, call_key: Hashable) -> CacheEntry:
        self.compile_counts[call_key] += 1
        # After a last, smaller batch, the usual shape keeps its static graph and its recording.
        self.entries = sorted([entry, *self.entries], key=lambda each: each.is_dynamic)
        return entry

    def _split_sequential(self, sequence: nn.Module) -> Iterator[Callable[[Any], Any]]:
        """Each run of built-in layers in an uncaptured Sequential gets its own graph."""
        children = get_children(sequence).items()
        for is_builtin, group in groupby(children, lambda child: _can_join_segment(child[1])):
            layers = dict(group)
            if is_builtin and len(layers) > 1:
                yield self._get_segment_call(layers, sequence.training)
            else:
                yield from layers.values()

    def _get_segment_call(
        self, layers: dict[str, nn.Module], training: bool
    ) -> Callable[[Any], Any]:
        key = f"{self.name}{list(layers)}"
        if (
            key not in self.sequential_segments
            or get_children(self.sequential_segments[key][0]) != layers
        ):
            segment = nn.Sequential(OrderedDict(layers))
            call = FusedCall(segment, self.name, self.model)
            call.key = key
            self.sequential_segments[key] = segment, call
        segment, call = self.sequential_segments[key]
        vars(segment)["training"] = training
        return lambda value: call.forward(segment, (value,), {})


skip_frame_compilation(FusedCall.__call__)


def _may_be_fusable(module: nn.Module) -> bool:
    """A user's layer with a parameter of its own may pass that to F.prelu.

    One with a `running_var` may be a frozen batch norm.
    """
    if _is_builtin_layer(module) or isinstance(module, FUSABLE_LAYERS):
        return isinstance(module, FUSABLE_LAYERS)
    has_statistics = "running_var" in dict(module.named_buffers(recurse=False))
    return has_statistics or next(module.parameters(recurse=False), None) is not None


def attach_fused_calls(
    model: nn.Module, report: FusionReport, inplace: bool, cuda_graphs: bool
) -> None:
    """Gives a FusedCall to the model, and to each submodule that may have a match."""
    state = ModelState(report, inplace, ReplayPolicy(report) if cuda_graphs else None, {})
    candidate_names: set[str] = {""}
    for name, module in model.named_modules(remove_duplicate=False):
        if _may_be_fusable(module):
            candidate_names.update(accumulate(name.split("."), join_names))
    for name, module in model.named_modules():
        if _is_compiled(module):
            report.record_result(name, name, f"{name or 'the model'} is compiled")
        elif name in candidate_names and not isinstance(
            module, PReLU
        ):  # which runs its kernel anyway
            vars(module)[CALL_SLOT] = FusedCall(module, name, state)
            report.intercepted_names.add(name)
