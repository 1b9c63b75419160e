"""Prints the tables of a result file from benchmarks.models, and draws its chart next to it."""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from ..common.results import COLORS, Row, format_table, load_json
from .networks import GROUPS
from .variants import MODES, NAMES, is_baseline

Networks = dict[str, Row]  # by name
BEST = "best baseline"
# The title, mode and field of each table.
_TABLES = [
    ("Training step, ms", "step", "milliseconds"),
    ("Inference, ms", "inference", "milliseconds"),
    ("First training step, s", "step", "first_call_seconds"),
    ("Training steps until full speed", "step", "slow_call_count"),
    ("Time until full speed, s", "step", "slow_call_seconds"),
    ("Peak reserved memory in training, GiB", "step", "peak_reserved_gib"),
    ("Peak allocated memory of a step, above the model, GiB", "step", "peak_allocated_gib"),
]
_CHART_STYLES = {
    "compile": ("torch.compile", COLORS["compile"]),
    BEST: (BEST, "#d55e00"),
    "fuse": ("fuse", COLORS["custom_op"]),
    "backend": ('backend="paddle_ops"', "#56b4e9"),
}


def _get_baseline_times(network: Row, mode: str) -> dict[str, float]:
    times = {key: _get_value(network, key, mode) for key in network["variants"] if is_baseline(key)}
    return {key: value for key, value in times.items() if value is not None}


def _get_value(network: Row, variant: str, mode: str, field: str = "milliseconds") -> Any:
    if variant == BEST:
        return min(_get_baseline_times(network, mode).values(), default=None)
    return network["variants"].get(variant, {}).get(mode, {}).get(field)


def _has_best_baseline(networks: Networks) -> bool:
    """Whether the best baseline can differ from the plain compile or reduce-overhead variant."""
    keys = {key for network in networks.values() for key in network["variants"] if is_baseline(key)}
    return len(keys) > 1 or not keys <= set(NAMES)


def _divide(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _get_speedups(networks: Networks, variant: str, baseline: str, mode: str) -> list[float]:
    ratios = (
        _divide(_get_value(network, baseline, mode), _get_value(network, variant, mode))
        for network in networks.values()
    )
    return [ratio for ratio in ratios if ratio]


def _split_groups(networks: Networks) -> dict[str, Networks]:
    groups = {g: {n: networks[n] for n in names if n in networks} for g, names in GROUPS.items()}
    return {group: members for group, members in groups.items() if members}


def summarize(networks: Networks) -> list[Row]:
    """Returns the geometric mean and the minimum of each variant's speedup over each baseline."""
    baselines = ["compile", "reduce-overhead", *[BEST] * _has_best_baseline(networks)]
    pairs = [*product(("fuse", "fuse-in-place", "backend"), ("eager", *baselines))]
    pairs += product(baselines, ["eager"])
    rows = []
    for (group, members), (variant, baseline) in product(_split_groups(networks).items(), pairs):
        speedups = {mode: _get_speedups(members, variant, baseline, mode) for mode in MODES}
        if not any(speedups.values()):
            continue
        # A range shows that a mode lacks some networks.
        counts = sorted({len(ratios) for ratios in speedups.values() if ratios})
        row: Row = {"networks": f"{' to '.join(map(str, counts))} {group}", "variant": variant}
        row["speedup over"] = baseline
        for mode, ratios in speedups.items():
            row[f"{mode}, mean"] = geometric_mean(ratios) if ratios else None
            row[f"{mode}, minimum"] = min(ratios, default=None)
        rows.append(row)
    return rows


def make_tables(networks: Networks) -> Iterator[tuple[str, list[Row]]]:
    """Yields the title and the rows, one for each network, of each table that has a value."""
    for title, mode, field in _TABLES:
        rows = []
        for name, network in networks.items():
            row = {variant: _get_value(network, variant, mode, field) for variant in NAMES}
            if field == "peak_reserved_gib":
                row["fuse / eager"] = _divide(row["fuse"], row["eager"])
            times = _get_baseline_times(network, mode)
            if field == "milliseconds" and times and _has_best_baseline(networks):
                row[BEST] = min(times.values())
                row["its variant"] = min(times, key=times.__getitem__)
                row["baselines measured"] = len(times)
                row["best / fuse"] = _divide(row[BEST], row["fuse"])
            if any(value is not None for value in row.values()):
                shape = "×".join(map(str, network["inputs"][mode]))
                shape = shape if field == "milliseconds" else None
                rows.append({"network": name, "input": shape} | row)
        if rows:
            yield title, rows


def _format_details(networks: Networks) -> Iterator[str]:
    for name, network in networks.items():
        for variant, modes in network["variants"].items():
            for mode, result in modes.items():
                prefix = f"{name} {variant} {mode}:"
                for milliseconds, count, kernel in result.get("kernels", ()):
                    yield f"{prefix} {milliseconds:6.2f} ms {count:4} × {kernel:.150}"
                if "float64_difference" in result:
                    yield f"{prefix} differs by {result['float64_difference']:.0e} in float64"
                if "error" in result:
                    yield f"{prefix} {result['error']}"
                if variant.startswith("reduce-overhead") and result.get("graph_pool_gib") == 0:
                    yield f"{prefix} recorded no CUDA graph"


def draw_chart(networks: Networks, title: str, path: Path) -> None:
    """Bars start at eager's speed, so a slowdown points left."""
    variants = [BEST if _has_best_baseline(networks) else "compile", "fuse", "backend"]
    variants = [v for v in variants if any(_get_speedups(networks, v, "eager", m) for m in MODES)]
    if not variants:
        return
    subsets: dict[str, Networks] = {}
    for group, members in _split_groups(networks).items():
        subsets |= {name: {name: network} for name, network in members.items()}
        subsets[f"geometric mean, {group}"] = members
    figure = Figure((10, 1.4 + len(subsets) * (0.1 + 0.12 * len(variants))), layout="constrained")
    panels: Any = figure.subplots(1, 2, sharey=True)
    thickness = 0.8 / len(variants)
    for panel, mode in zip(panels, MODES, strict=True):
        for variant_index, variant in enumerate(variants):
            ratios = {
                index - 0.4 + (variant_index + 0.5) * thickness: geometric_mean(speedups)
                for index, members in enumerate(subsets.values())
                if (speedups := _get_speedups(members, variant, "eager", mode))
            }
            label, color = _CHART_STYLES[variant]
            lengths = [ratio - 1 for ratio in ratios.values()]
            bars = panel.barh(list(ratios), lengths, thickness, 1, color=color, label=label)
            panel.bar_label(bars, [f"{r:.2f}" for r in ratios.values()], padding=2, fontsize=7)
        panel.use_sticky_edges = False
        panel.margins(x=0.1, y=0.01)
        panel.axvline(1, color="black", linewidth=0.6)
        panel.set_title("training step" if mode == "step" else mode)
        panel.set_xlabel("speedup over eager PyTorch (higher is better)")
    panels[0].set_yticks(range(len(subsets)), subsets)
    panels[0].invert_yaxis()
    for label in panels[0].get_yticklabels():
        label.set_fontweight("normal" if label.get_text() in networks else "bold")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def print_report(path: Path) -> None:
    results = load_json(path)
    networks = results["networks"]
    print(*_format_details(networks), f"\n{results['machine']}", sep="\n")
    for title, rows in *make_tables(networks), ("Speedups", summarize(networks)):
        if rows:
            print(f"\n{title}:\n\n{format_table(rows)}")
    print(f"\nResults are in {path}", flush=True)
    draw_chart(networks, results["machine"], path.with_suffix(".png"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.models.report", description=__doc__)
    parser.add_argument("results", type=Path)
    print_report(parser.parse_args().results)
