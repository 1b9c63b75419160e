"""What fuse did with each PReLU and each other match."""

import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import reduce
from typing import Any, NamedTuple

from torch import nn

from ..graph.layer_kinds import LAYER_KINDS, NORM_KIND, LayerKind
from ..nn import PReLU
from ..ops.fast_path import has_kernels
from .errors import warn_internal_error


class FusionStatus(Enum):
    FUSED = "fused"
    STANDALONE_KERNEL = "standalone kernel"
    NOT_FUSED = "not fused"  # left to PyTorch
    NOT_CALLED = "not called"


class FusionRecord(NamedTuple):
    prelu: str  # the name of the match's PReLU, or else of its norm or convolution
    layers: tuple[str, ...]  # the other layers in its kernel
    inplace: bool
    reason: str  # why it is not fused, or not in place as requested
    status: FusionStatus

    @property
    def has_kernel(self) -> bool:
        return self.status in (FusionStatus.FUSED, FusionStatus.STANDALONE_KERNEL)

    def __str__(self) -> str:
        text = f"fused with {', '.join(self.layers)}" if self.layers else self.status.value
        text += ", in place" if self.inplace else ""
        return f"{self.prelu}: {text}" + (f" ({self.reason})" if self.reason else "")


class ReplayRecord(NamedTuple):
    is_replayed: bool
    reason: str  # why not

    def __str__(self) -> str:
        return "replayed as a CUDA graph" if self.is_replayed else f"not replayed ({self.reason})"


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name[:1] not in ("", ":") else prefix + name


def _merge_records(first: FusionRecord, second: FusionRecord) -> FusionRecord:
    """For a layer that is called more than once. The best status counts."""
    layers = tuple(dict.fromkeys(first.layers + second.layers))
    inplace, reason = first.inplace and second.inplace, first.reason or second.reason
    status = min(first.status, second.status, key=list(FusionStatus).index)
    return FusionRecord(first.prelu, layers, inplace, reason, status)


class LayerCall(NamedTuple):
    name: str
    kind: LayerKind
    has_kernel: bool


class GraphReport(NamedTuple):
    """Of one graph. The names are relative to the module that it was captured from."""

    records: list[FusionRecord]
    calls: list[LayerCall]


class LayerCount(NamedTuple):
    on_kernels: int
    on_pytorch: int


class ReportSnapshot(list[FusionRecord]):
    """A FusionReport's contents at one time. It refers to no model, and so can be pickled."""

    def __init__(self, records: Iterable[FusionRecord] = ()) -> None:
        super().__init__(records)
        self.captures = 0
        self.replays: dict[str, ReplayRecord] = {}
        self.counts: dict[str, LayerCount] = {}  # by plural name; empty before the first call
        self.fallback_reason = ""  # why the model's own forward runs as Python

    def format_counts(self) -> str:
        if not self.counts:
            return "The model has not been called yet."
        counts = self.counts.items()
        fused = ", ".join(f"{count.on_kernels} of {sum(count)} {name}" for name, count in counts)
        left_count = sum(count.on_pytorch for _, count in counts)
        return f"On our kernels: {fused}; {left_count} left to PyTorch."

    def format_header(self) -> list[str]:
        reason = self.fallback_reason
        return [self.format_counts(), *[f"Not captured as one graph: {reason}."] * bool(reason)]

    def __str__(self) -> str:
        replays = (f"{name or 'the model'}: {record}" for name, record in self.replays.items())
        return "\n".join((*self.format_header(), *map(str, self), *replays))


class _Event(NamedTuple):
    """The start of a module's call."""

    timestamp: int
    module: str
    result: str | GraphReport  # a string is why it runs as Python


_NO_EVENT = _Event(0, "", "")


class FusionReport(Sequence[FusionRecord]):
    """A record for each PReLU, then for each other match and each norm, as of the latest calls."""

    def __init__(self, model: nn.Module) -> None:
        self.captures = 0  # how often TorchDynamo has traced the model or a submodule
        self.replays: dict[str, ReplayRecord] = {}  # the last call of each captured module on a GPU
        self._has_warned = False
        self._events: dict[str, tuple[int, str, str | GraphReport]] = {}
        names = {module: name for name, module in model.named_modules()}
        self.intercepted_names: set[str] = set()  # of the modules that record each of their calls
        self._kinds = {
            name: kind
            for module, name in names.items()
            for kind in LAYER_KINDS
            if isinstance(module, kind.layer_classes)
        }
        self._custom_prelus = {
            name: weakref.ref(module) for module, name in names.items() if isinstance(module, PReLU)
        }
        self._prelus = [name for module, name in names.items() if isinstance(module, nn.PReLU)]
        paths = model.named_modules(remove_duplicate=False)
        self._canonical_names = {path: names[module] for path, module in paths}

    def record_result(self, key: str, module: str, result: str | GraphReport) -> None:
        """`result` is why the module runs unfused, or describes its graph."""
        self._events[key] = time.perf_counter_ns(), module, result  # faster than an _Event

    def warn_once(self, error: Exception) -> None:
        """An internal error would repeat for every submodule of the model."""
        should_warn, self._has_warned = not self._has_warned, True
        if should_warn:
            warn_internal_error(error)

    def _resolve_name(self, module: str, name: str) -> str:
        path = join_names(module, name)
        return self._canonical_names.get(path, path)

    def _get_latest_ancestor_event(self, name: str) -> tuple[_Event, str]:
        """The last call that an enclosing module started, and why the innermost ran as Python."""
        latest, reason = _NO_EVENT, ""
        path = name.partition(":")[0].split(".")
        for depth in range(len(path) + 1):
            event = _Event(*self._events.get(".".join(path[:depth]), _NO_EVENT))
            if event.timestamp > latest.timestamp:
                latest, reason = event, event.result if isinstance(event.result, str) else reason
        return latest, reason

    def _get_graph_reports(self) -> dict[str, GraphReport]:
        """By layer name: what the last graph with that layer has on it, if that is current."""
        latest: dict[str, tuple[int, GraphReport]] = {}
        for timestamp, module, result in sorted(self._events.values(), key=lambda event: event[0]):
            if isinstance(result, str):
                continue
            reports: dict[str, GraphReport] = defaultdict(lambda: GraphReport([], []))
            for record in result.records:
                name = self._resolve_name(module, record.prelu)
                layers = tuple(self._resolve_name(module, layer) for layer in record.layers)
                reports[name].records.append(record._replace(prelu=name, layers=layers))
            for call in result.calls:
                reports[self._resolve_name(module, call.name)].calls.append(call)
            latest |= {name: (timestamp, report) for name, report in reports.items()}
        return {
            name: report
            for name, (timestamp, report) in latest.items()
            if timestamp >= self._get_latest_ancestor_event(name)[0].timestamp
        }

    def _merge_graph_records(self, records: list[FusionRecord]) -> FusionRecord:
        record = reduce(_merge_records, records)
        if record.layers:
            return record
        _, fallback_reason = self._get_latest_ancestor_event(record.prelu)
        reason = "; ".join(filter(None, (record.reason, fallback_reason)))
        return record._replace(reason=reason or "no adjacent layer can be fused")

    def _describe_uncaptured_layer(self, name: str) -> FusionRecord:
        event, reason = self._get_latest_ancestor_event(name)
        # Inside a compiled module, which is not intercepted, no layer records its calls.
        is_skipped = event.module != name and {name, event.module} <= self.intercepted_names
        if is_skipped or not reason or not isinstance(event.result, str):
            return FusionRecord(
                name, (), False, "it has not been called yet", FusionStatus.NOT_CALLED
            )
        layer = self._custom_prelus[name]() if name in self._custom_prelus else None
        if layer is not None and all(map(has_kernels, layer.parameters())):
            return FusionRecord(name, (), layer.inplace, reason, FusionStatus.STANDALONE_KERNEL)
        return FusionRecord(name, (), False, reason, FusionStatus.NOT_FUSED)

    def take_snapshot(self) -> ReportSnapshot:
        reports = self._get_graph_reports()
        calls = [call for report in reports.values() for call in report.calls]
        records = {
            name: self._merge_graph_records(report.records)
            for name, report in reports.items()
            if report.records
        }
        for name, kind in self._kinds.items():
            if name in reports:
                continue
            record = self._describe_uncaptured_layer(name)
            if record.status is not FusionStatus.NOT_CALLED:
                calls.append(LayerCall(name, kind, record.has_kernel))
                if kind is NORM_KIND:
                    records[name] = record
        prelus = {name: self._describe_uncaptured_layer(name) for name in self._prelus}
        snapshot = ReportSnapshot((prelus | records).values())
        snapshot.captures, snapshot.replays = self.captures, dict(self.replays)
        for kind in LAYER_KINDS if self._events else ():
            flags = [call.has_kernel for call in calls if call.kind is kind]
            snapshot.counts[kind.plural_name] = LayerCount(flags.count(True), flags.count(False))
        _, _, result = self._events.get("", _NO_EVENT)
        snapshot.fallback_reason = result if isinstance(result, str) else ""
        return snapshot

    @property
    def counts(self) -> dict[str, LayerCount]:
        """For "norms" and "activations": how many run on our kernels, and how many do not."""
        return self.take_snapshot().counts

    def __iter__(self) -> Iterator[FusionRecord]:
        return iter(self.take_snapshot())

    def __getitem__(self, index: Any) -> Any:
        return self.take_snapshot()[index]

    def __len__(self) -> int:
        return len(self.take_snapshot())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == list(other)

    def __repr__(self) -> str:
        return repr(self[:])

    def __str__(self) -> str:
        return str(self.take_snapshot())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # nothing is fused in a copy of the model
