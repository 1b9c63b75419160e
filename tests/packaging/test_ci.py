"""The control flow of .ci/run."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

CI_DIRECTORY = Path(__file__).parents[2] / ".ci"
SCRIPTS = ["lint", "cuda", "oldest-cuda", "sanitize"]


@pytest.mark.parametrize("failing_step", [None, *SCRIPTS, "tests"])
def test_ci_run_with_stub_steps_reports_each_status_and_time(tmp_path, failing_step):
    stubs = {f".ci/{name}": f"printf output; exit {int(name == failing_step)}" for name in SCRIPTS}
    stubs["run"] = f'[ "$2" = --version ] || exit {int(failing_step == "tests")}'
    stubs[".venv/bin/python"] = "true"
    for name, body in stubs.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
    script = shutil.copy(CI_DIRECTORY / "run", tmp_path / ".ci")
    result = subprocess.run([script], capture_output=True, text=True)
    assert result.returncode == int(failing_step is not None)
    for name in [*SCRIPTS, "tests"]:
        pattern = rf"^=== {name}: status {int(name == failing_step)}, \d+ s \(CPU: \d+ s user"
        assert re.search(pattern, result.stdout, re.MULTILINE), result.stdout
