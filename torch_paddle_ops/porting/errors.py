"""The exception for a checkpoint that cannot be loaded, and the parts of its message."""

import reprlib
from typing import Any

MAX_LISTED_KEYS = 8


class CheckpointError(Exception):
    """Why a file cannot be loaded, as the rest of a sentence that starts with its name."""


def raise_if_errors(*categories: list[str], summary: str = "") -> None:
    """Lists the first errors of each category."""
    lines = [f"{summary or 'does not match the model'}. The model is unchanged:"]
    for errors in categories:
        lines += errors[:MAX_LISTED_KEYS]
        if len(errors) > MAX_LISTED_KEYS:
            lines.append(f"and {len(errors) - MAX_LISTED_KEYS} more such errors")
    if any(categories):
        raise CheckpointError("\n  ".join(lines))


def format_value(value: Any) -> str:
    """A short description of a value from the file. Its repr could be exponentially long."""
    return reprlib.repr(value) if isinstance(value, str) else f"of type {type(value).__name__}"


def join_truncated(items: list[str]) -> str:
    omitted_count = len(items) - MAX_LISTED_KEYS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(items[:MAX_LISTED_KEYS]) + suffix
