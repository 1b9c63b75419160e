"""Tables and charts from measurement.measure_case's rows."""

import statistics
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from ..common.results import COLORS, Row, format_table
from .cases import INTERFACES, NORMS, REDUCTIONS

_LABELS = {
    "custom_op": "torch_paddle_ops",
    "eager": "eager PyTorch",
    "compile": "torch.compile",
    "float16": "eager, float16",
    "liger": "Liger",
}
_CATEGORIES = ("prelu", "lerp", "pow", "reductions", "norms", "norm sweep")


def format_row(row: Row) -> str:
    attributes = [
        row["name"],
        "x".join(map(str, row["x"])),
        "" if row["parameter"] is None else str(row["parameter"]).replace(" ", ""),
        "" if row["layout"] == "contiguous" else row["layout"],
        f"groups={row['groups']}" if row.get("groups") else "",
        "residual" * row.get("residual", False),
        "fp32-parameter" * bool(row["parameter_dtype"]),
        "mismatched-grad-layout" * row["has_mismatched_grad_layout"],
        "frozen" * row["is_frozen"],
        "" if row["interface"] == "op" else row["interface"],
    ]
    seconds = row["seconds"]
    ratios = "  ".join(
        f"{name} {value / seconds['custom_op']:.2f}x"
        for name, value in seconds.items()
        if name != "custom_op"
    )
    mode = "train" if row["is_training"] else "fwd"
    return (
        f"{row['op']:8} {' '.join(filter(None, attributes)):58} {row['dtype']:8} {mode:5} "
        f"{seconds['custom_op'] * 1e6:9.1f} us  {ratios}"
    )


def _get_category(row: Row) -> str:
    if row["op"] in NORMS:
        return "norm sweep" if row["name"].startswith("#") else "norms"
    return "reductions" if row["op"] in REDUCTIONS else row["op"]


def _get_mean_ratio(rows: Iterable[Row], numerator: str, denominator: str) -> float | None:
    ratios = [
        row["seconds"][numerator] / row["seconds"][denominator]
        for row in rows
        if {numerator, denominator} <= row["seconds"].keys()
    ]
    return statistics.geometric_mean(ratios) if ratios else None


def _get_speedup(row: Row) -> float:
    return (
        min(
            value
            for name, value in row["seconds"].items()
            if name not in ("custom_op", "roofline", *INTERFACES)
        )
        / row["seconds"]["custom_op"]
    )


def summarize(rows: list[Row]) -> list[Row]:
    """Returns the geometric means of the time ratios, for each category of cases and each pass."""
    dense_rows = [row for row in rows if row["is_large"] and row["is_dense"]]
    groups = {name: [r for r in dense_rows if _get_category(r) == name] for name in _CATEGORIES}
    groups["all large, dense"] = dense_rows
    groups["large, not dense"] = [row for row in rows if row["is_large"] and not row["is_dense"]]
    for row in rows:
        if row["name"] == "tiny":
            interface = "norm" if row["op"] in NORMS else row["interface"]
            groups.setdefault(f"tiny {row['op']} {interface}", []).append(row)
        elif not row["is_large"]:
            groups.setdefault("small", []).append(row)
    ratios = {
        "time / roofline": ("custom_op", "roofline"),
        "layer / roofline": ("layer", "roofline"),
    }
    ratios |= {f"speedup over {name}": (name, "custom_op") for name in list(_LABELS)[1:]}
    return [
        {"cases": name, "pass": "training" if is_training else "forward", "count": len(selected)}
        | {title: _get_mean_ratio(selected, *pair) for title, pair in ratios.items()}
        for name, group in groups.items()
        for is_training in (False, True)
        if (selected := [row for row in group if row["is_training"] == is_training])
    ]


def format_summary(rows: list[Row]) -> str:
    """Geometric means as a Markdown table, then the cases with the lowest speedups."""
    lines = [format_table(summarize(rows))]
    dense_rows = [row for row in rows if row["is_large"] and row["is_dense"]]
    worst = sorted([row for row in rows if row["is_large"]] or rows, key=_get_speedup)[:10]
    lines += ["", "Lowest speedup over the fastest baseline:", *map(format_row, worst)]
    if slowest := sorted(
        dense_rows, key=lambda row: _get_mean_ratio([row], "roofline", "custom_op")
    )[:5]:
        lines += ["", "Furthest from the roofline:", *map(format_row, slowest)]
    return "\n".join(lines)


def draw_chart(rows: list[Row], title: str, path: Path, by_length: bool) -> None:
    figure = Figure((10, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    base = "roofline" if all("roofline" in row["seconds"] for row in rows) else "eager"
    names = [name for name in _LABELS if any(name in row["seconds"] for row in rows)]
    if by_length:
        for panel, dtype in zip(panels, dict.fromkeys(row["dtype"] for row in rows), strict=False):
            for name in names:
                selected_rows = [
                    row
                    for row in rows
                    if row["dtype"] == dtype and name in row["seconds"] and not row["is_training"]
                ]
                ratios = [_get_mean_ratio([row], name, base) for row in selected_rows]
                panel.loglog(
                    [row["x"][-1] for row in selected_rows],
                    ratios,
                    ".",
                    markersize=4,
                    color=COLORS[name],
                    label=_LABELS[name],
                )
            panel.set(title=dtype, xlabel="row length")
            panel.yaxis.set_major_formatter("{x:g}")
    else:
        categories = [category for category in _CATEGORIES if category in map(_get_category, rows)]
        for panel, is_training in zip(panels, (False, True), strict=True):
            width = 0.8 / len(names)
            for k, name in enumerate(names):
                ratios = [
                    _get_mean_ratio(
                        (
                            r
                            for r in rows
                            if _get_category(r) == f and r["is_training"] == is_training
                        ),
                        name,
                        base,
                    )
                    or 0
                    for f in categories
                ]
                offsets = [n - 0.4 + (k + 0.5) * width for n in range(len(categories))]
                bars = panel.bar(offsets, ratios, width, color=COLORS[name], label=_LABELS[name])
                panel.bar_label(bars, [f"{r:.2f}" if r else "" for r in ratios], fontsize=7)
            panel.set_xticks(range(len(categories)), categories)
            panel.set_title("forward + backward" if is_training else "forward")
    for panel in panels:
        panel.axhline(1, color="black", linewidth=0.6)
    panels[0].set_ylabel(f"time / {base} (lower is better)")
    panels[0].legend(fontsize=8)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
