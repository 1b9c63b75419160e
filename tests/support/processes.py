"""The repository root, and helpers that run Python in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments, cwd=ROOT, fails=False, **environment):
    """Returns stdout and stderr. Checks that the exit status is nonzero if and only if `fails`."""
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert bool(process.returncode) == fails, process.stdout + process.stderr
    return process.stdout + process.stderr


def run_script(script, directory=ROOT):
    """Returns the stdout of `script`, which must succeed and write nothing to stderr."""
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r})\n{script}"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout
