"""The result type of `compare`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..fusion.report import FusionStatus, ReportSnapshot


@dataclass
class Measurements:
    """One variant's results, in seconds and bytes. A field that was not measured is None."""

    step: float | None = None
    inference: float | None = None
    peak_memory: int | None = None  # on the GPUs; of a step, or else of inference
    first_step: float | None = None  # or else the first inference
    output_difference: float | None = None
    gradient_difference: float | None = None


def _format_value(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)


def _format_time(seconds: float | None, eager: float | None) -> str:
    if seconds is None:
        return ""
    speedup = f" ({eager / seconds:.2f}x)" if eager else ""
    return f"{seconds * 1e3:.{3 if seconds < 1e-3 else 2}f} ms{speedup}"


@dataclass(repr=False)
class Comparison(Mapping[str, Measurements]):
    """Maps each variant's name to its Measurements, "eager" first."""

    measurements: dict[str, Measurements]
    conditions: str
    fusion_report: ReportSnapshot = field(default_factory=ReportSnapshot)
    notes: list[str] = field(default_factory=list)  # such as why a measurement is missing

    def __getitem__(self, variant: str) -> Measurements:
        return self.measurements[variant]

    def __iter__(self) -> Iterator[str]:
        return iter(self.measurements)

    def __len__(self) -> int:
        return len(self.measurements)

    def _format_cells(self, name: str) -> dict[str, str]:
        variant, eager = self[name], self["eager"]
        first_title = "first step" if eager.step is not None else "first call"
        peak_bytes = variant.peak_memory
        return {
            "": name,
            "step": _format_time(variant.step, eager.step),
            "inference": _format_time(variant.inference, eager.inference),
            "peak memory": "" if peak_bytes is None else f"{peak_bytes / 2**20:,.0f} MiB",
            first_title: _format_value(variant.first_step, "{:.2f} s"),
            "outputs differ": _format_value(variant.output_difference, "{:.1e}"),
            "gradients differ": _format_value(variant.gradient_difference, "{:.1e}"),
        }

    def _format_table(self) -> Iterator[str]:
        rows = [self._format_cells(name) for name in self]
        widths = {title: max(len(row[title]) for row in rows) for title in rows[0]}
        for row in {title: title for title in widths}, *rows:
            cells = (row[t].rjust(max(width, len(t))) for t, width in widths.items() if t and width)
            yield "   ".join((row[""].ljust(widths[""]), *cells)).rstrip()

    def _format_fusions(self) -> Iterator[str]:
        report, groups = self.fusion_report, defaultdict(list)
        for record in report:
            if record.reason:
                groups[record.status, record.reason].append(record.prelu or "the model")
        if report.counts:
            yield from report.format_header()
        fused_count = sum(record.status is FusionStatus.FUSED for record in report)
        yield f"Fused {fused_count} of {len(report)} chains." if report else "Nothing was fused."
        for (status, reason), names in groups.items():
            suffix = f" and {len(names) - 3} more" if len(names) > 3 else ""
            yield f"{', '.join(names[:3])}{suffix}: {status.value} ({reason})"

    def __repr__(self) -> str:
        table, fusions = self._format_table(), self._format_fusions()
        return "\n".join((self.conditions, "", *table, "", *fusions, *self.notes))
