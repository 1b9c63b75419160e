"""Counts the norms of public models, and the activations beside them, that run on our kernels.

Each model must also match its unfused copy in float64, or the exit status is 1.
"""

import sys
import traceback

import torch

from ..common.options import make_parser
from ..common.results import Row, describe_run, format_table, save_json
from .measurement import measure_case
from .models import MODELS

_COLUMNS = {"norms": "norms", "adjacent_activations": "activations beside them"}


def _format_count(on_kernels: int, total: int) -> str:
    return f"{on_kernels} of {total}"


def _summarize_model(result: Row) -> Row:
    if "error" in result:
        return {"error": result["error"]}
    discrepancies = [
        f"{_format_count(*reported)} {name}, not {_format_count(*result[name])}"
        for name, reported in result["reported"].items()
        if reported != result[name]
    ]
    difference = f"{max(result['differences'].values()):.0e}"
    return {title: _format_count(*result[name]) for name, title in _COLUMNS.items()} | {
        "difference": difference if result["matches"] else f"{difference}, too large",
        "one graph": "no" if result["fallback_reason"] else "yes",
        "the report": "; ".join(discrepancies) or "agrees",
    }


def summarize(results: dict[str, Row]) -> list[Row]:
    measured, totals = [result for result in results.values() if "error" not in result], {}
    for name, title in _COLUMNS.items():
        on_kernels, total = (sum(result[name][index] for result in measured) for index in (0, 1))
        percentage = f" ({on_kernels / total:.1%})" if total else ""
        totals[title] = _format_count(on_kernels, total) + percentage
    rows = [{"model": name} | _summarize_model(result) for name, result in results.items()]
    return [*rows, {"model": f"all {len(measured)}"} | totals]


def main() -> None:
    parser = make_parser("benchmarks.coverage", __doc__)
    parser.add_argument("models", nargs="*", help=f"names or libraries, of: {', '.join(MODELS)}")
    options = parser.parse_args()
    selectors = {name: {name, name.partition("/")[0]} for name in MODELS}
    if unknown := set(options.models).difference(*selectors.values()):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    results: dict[str, Row] = {}
    for name, make_case in MODELS.items():
        if options.models and selectors[name].isdisjoint(options.models):
            continue
        torch.manual_seed(0)
        try:
            results[name] = measure_case(make_case(), options.device)
        except Exception as error:
            traceback.print_exc()
            results[name] = {"error": f"{type(error).__name__}: {error}".partition("\n")[0]}
        print(name, results[name], file=sys.stderr)
        run = describe_run("benchmarks.coverage", options.device)
        save_json(
            run | {"summary": summarize(results), "models": results},
            options.output_directory / f"coverage-{options.device}.json",
        )
    print(format_table(summarize(results)))
    if not all(result.get("matches") for result in results.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
