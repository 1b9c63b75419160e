"""Regenerates the tables and charts of docs/performance.md from the files in docs/results/.

Between `<!-- summary: NAME... -->` and `<!-- end -->` it writes the summaries of the files
NAME.json as one table. `<!-- networks: NAME -->` adds the per-network tables of a models file.
"""

import argparse
import re
from pathlib import Path

from .common.results import Row, format_table, load_json
from .models import report as model_report
from .ops import report as op_report

DOCS = Path(__file__).parents[1] / "docs"
BLOCK = re.compile(r"(<!-- (summary|networks): ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
CHARTS = {
    "models-cuda-bfloat16": "h100-models.png",
    "workloads-cuda": "h100.png",
    "rows-cuda": "h100-rows.png",
}


def _format_source(results: Row) -> str:
    commands = ", ".join(f"`{command}`" for command in results["command"].split("; "))
    return f"Version {results['version']} on {results['machine']}: {commands}"


def _get_summary(results: Row) -> list[Row]:
    return (
        results["summary"] if "summary" in results else model_report.summarize(results["networks"])
    )


def _format_block(kind: str, names: list[str], directory: Path) -> str:
    paths = {name: directory / f"{name}.json" for name in names}
    files = {name: load_json(path) for name, path in paths.items() if path.exists()}
    if not files:
        return "No results are recorded."
    if len(names) > 1:
        files = {name.split("-", 2)[-1]: files[name] for name in files}  # without suite and device
        rows = [{"run": name} | row for name in files for row in _get_summary(files[name])]
        sources = (f"- {name}: {_format_source(results)}" for name, results in files.items())
        return "\n".join((format_table(rows), "", *sources))
    (results,) = files.values()
    parts = [_format_source(results)]
    if summary := _get_summary(results):
        parts.append(format_table(summary))
    if kind == "networks":
        for title, rows in model_report.make_tables(results["networks"]):
            parts += f"{title}:", format_table(rows)
    return "\n\n".join(parts)


def render_page(text: str, results_directory: Path) -> str:
    def replace(match: re.Match[str]) -> str:
        return (
            f"{match[1]}{_format_block(match[2], match[3].split(), results_directory)}\n{match[4]}"
        )

    return BLOCK.sub(replace, text)


def draw_charts(docs_directory: Path) -> None:
    """Skips transcribed files, whose charts were drawn from the raw measurements."""
    for name, file_name in CHARTS.items():
        results = load_json(docs_directory / "results" / f"{name}.json")
        title = f"{results['machine']}, version {results['version']}"
        path = docs_directory / file_name
        if "source" in results:
            continue
        if "networks" in results:
            model_report.draw_chart(results["networks"], title, path)
        else:
            op_report.draw_chart(results["rows"], title, path, by_length=name.startswith("rows"))


def main() -> None:
    argparse.ArgumentParser("python -m benchmarks.page", description=__doc__).parse_args()
    path = DOCS / "performance.md"
    path.write_text(render_page(path.read_text("utf-8"), DOCS / "results"), "utf-8")
    draw_charts(DOCS)


if __name__ == "__main__":
    main()
