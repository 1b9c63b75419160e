"""Fills torch.compile's cache in several processes, since compiling is most of a suite's time."""

import atexit
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from ..common.processes import run_in_processes, set_compile_cache
from . import measurement, norms
from .cases import Case

Job = tuple[Case, str, bool]  # with the device and is_training


def _compile_cases(jobs: list[Job]) -> Iterator[None]:
    for job in jobs:
        (norms if isinstance(job[0], norms.NormCase) else measurement).compile_case(*job)
        torch.cuda.empty_cache()
        yield


def precompile(jobs: list[Job], process_count: int, deadline: float) -> None:
    if not (jobs and process_count):
        return
    directory = tempfile.TemporaryDirectory()
    atexit.register(directory.cleanup)
    set_compile_cache(Path(directory.name))
    chunks = [jobs[index::process_count] for index in range(min(process_count, len(jobs)))]
    list(run_in_processes(_compile_cases, chunks, process_count, deadline))
    # Concurrent processes distort each other's autotuning, so it must run again.
    for config_path in Path(directory.name).rglob("*.best_config"):
        config_path.unlink()
