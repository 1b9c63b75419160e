"""Runs jobs side by side, each in a process of its own."""

import math
import multiprocessing
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple


class JobFailure(NamedTuple):
    message: str


def _run_job(function: Callable[[Any], Iterator[Any]], job: Any, sender: Connection) -> None:
    os.dup(sender.fileno())  # the parent sees the pipe's end only at exit, so `join` never blocks
    try:
        for result in function(job):
            sender.send(result)
    except Exception as error:
        traceback.print_exc()
        sender.send(JobFailure(f"{type(error).__name__}: {error}".partition("\n")[0][:300]))


def run_in_processes(
    function: Callable[[Any], Iterator[Any]],
    jobs: Sequence[Any],
    process_count: int,
    deadline: float = math.inf,
) -> Iterator[tuple[Any, Any]]:
    """Yields (job, result) for each result that `function(job)` yields, as soon as it exists.

    An exception or a crash yields a JobFailure, and affects no other job. Jobs start in order.
    Those that still run when time.monotonic() reaches `deadline` are killed.
    """
    context, pending = multiprocessing.get_context("spawn"), deque(jobs)
    running: dict[Any, tuple[Any, Any]] = {}
    try:
        while (pending or running) and (timeout := deadline - time.monotonic()) > 0:
            while pending and len(running) < process_count:
                job, (receiver, sender) = pending.popleft(), context.Pipe(duplex=False)
                process = context.Process(target=_run_job, args=(function, job, sender))
                process.start()
                sender.close()
                running[receiver] = job, process
            for receiver in wait(list(running), None if math.isinf(timeout) else timeout):
                job, process = running[receiver]
                try:
                    result = receiver.recv()
                except EOFError:
                    process.join()
                    del running[receiver]
                    if process.exitcode:
                        yield job, JobFailure(f"the process exited with code {process.exitcode}")
                else:
                    yield job, result
    finally:
        for _, process in running.values():
            process.kill()
        for _, process in running.values():
            process.join()


def set_compile_cache(directory: Path) -> None:
    """Gives this process and its children one torch.compile cache, and one compile thread each."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory.resolve())
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
