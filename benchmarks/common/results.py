"""Result files, and the Markdown tables that show them."""

import json
import platform
import re
import sys
from pathlib import Path
from typing import Any

import torch

import torch_paddle_ops
from torch_paddle_ops._libraries import INSTRUCTION_SET

Row = dict[str, Any]
COLORS = {
    "custom_op": "#0072b2",
    "eager": "#999999",
    "compile": "#e69f00",
    "float16": "#555555",
    "liger": "#d55e00",
}
# Options that do not affect the measurements, and may name local paths.
_UNRECORDED_OPTION = re.compile(r"--(out|cache-directory|time-limit)(=.*)?")


def describe_run(module: str, device: str) -> Row:
    """Returns the package version, hardware and command that a result file starts with."""
    processor = f"{platform.machine()} CPU, {INSTRUCTION_SET}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if device == "cuda" else processor
    words, arguments = ["python", "-m", module], iter(sys.argv[1:])
    for argument in arguments:
        if not _UNRECORDED_OPTION.fullmatch(argument):
            words.append(argument)
        elif "=" not in argument:
            next(arguments)
    return {
        "version": torch_paddle_ops.__version__,
        "machine": f"{hardware}, torch {torch.__version__}",
        "command": " ".join(words),
    }


def save_json(results: Row, path: Path) -> None:
    """Replaces the file atomically, so a run may be killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".part")
    temporary_path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    temporary_path.replace(path)


def load_json(path: Path) -> Row:
    return json.loads(path.read_text("utf-8"))


def _format_cell(value: Any) -> str:
    """Rounds a float to three digits. One with at most four digits is already rounded."""
    if isinstance(value, float) and float(f"{value:.4g}") != value:
        return f"{value:#.3g}" if value < 99.95 else f"{value:.0f}"
    return "" if value is None else str(value)


def format_table(rows: list[Row]) -> str:
    """Returns a Markdown table with a column for each key that has a value in some row."""
    keys = dict.fromkeys(key for row in rows for key in row)
    titles = [key for key in keys if any(row.get(key) is not None for row in rows)]
    lines = [titles, *([_format_cell(row.get(title)) for title in titles] for row in rows)]
    header, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join((header, "|---" * len(titles) + "|", *body))
