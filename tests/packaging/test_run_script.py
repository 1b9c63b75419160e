"""Which libraries ./run builds and removes, with stubs for pip, the compiler and the commands."""

import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("ninja")

from kernel_build import host

pytestmark = pytest.mark.skipif("avx2" not in host.INSTRUCTION_SETS, reason="needs x86-64")

# Concatenates its inputs, so that a library contains the text of its sources.
COMPILER = """
while [ $# != 0 ]; do
  case $1 in
    -o) output=$2; shift ;;
    -MF) depfile=$2; shift ;;
    *.cpp | *.o) inputs="$inputs $1" ;;
  esac
  shift
done
cat $inputs /dev/null >"$output"
[ -z "$depfile" ] || echo "$output: $inputs" >"$depfile"
! grep "#error" "$output"
"""
PYTHON = f"""
[ "$2" != kernel_build ] || exec '{sys.executable}' "$@"
echo "ran $*"
"""
# Runs the build hook of an editable install, as pip does.
PIP = f"""
case "$*" in
  *--editable*) '{sys.executable}' setup.py --quiet build_ext --inplace && exit ${{PIP_STATUS:-0}}
esac
"""
TORCH_WITHOUT_GPU = """
class cuda:
    is_available = staticmethod(lambda: False)
    get_device_capability = None
"""


@pytest.fixture
def project(tmp_path):
    shutil.copytree(host.ROOT / "kernel_build", tmp_path / "kernel_build")
    for name in ["run", "setup.py", "pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(host.ROOT / name, tmp_path)
    files = {
        ".venv/bin/python": f"#!/bin/sh{PYTHON}",
        ".venv/bin/pip": f"#!/bin/sh{PIP}",
        ".venv/bin/stub-compiler": f"#!/bin/sh{COMPILER}",
        "torch/__init__.py": TORCH_WITHOUT_GPU,
        "torch/version.py": "__version__ = '2.10.0'",
        "torch_paddle_ops/__init__.py": "",
        "csrc/bindings/op.cpp": "version 1",
    }
    for name, text in files.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    return tmp_path


def call_run_script(project, command, **variables):
    environment = os.environ | {
        "CXX": "stub-compiler",
        "ATEN_CPU_CAPABILITY": "avx2",
        "TORCH_CUDA_ARCH_LIST": "",
        "PADDLE_OPS_CUDA": "",
    }
    return subprocess.run(
        [project / "run", command], env=environment | variables, capture_output=True, text=True
    )


def read_libraries(project):
    paths = project.glob("torch_paddle_ops/_kernels_*.so")
    return {path.stem.removeprefix("_kernels_"): path.read_text() for path in paths}


@pytest.mark.parametrize(
    ("command", "expected"),
    [("example", {"avx2"}), ("benchmark", {"avx2"}), ("test", {"default", "avx2"})],
)
def test_run_without_gpu_builds_only_required_instruction_sets(project, command, expected):
    result = call_run_script(project, command)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.splitlines()[-1].startswith("ran ")
    assert set(read_libraries(project)) == expected
    assert {path.parent.name for path in project.glob("build/objects/*/csrc")} == expected
    assert "no GPU" in (project / "torch_paddle_ops/_kernels_cuda.txt").read_text()


def test_run_after_source_change_leaves_no_stale_library(project):
    call_run_script(project, "test")
    (project / "torch_paddle_ops/_kernels_cuda.so").write_text("version 1")
    (project / "csrc/bindings/op.cpp").write_text("version 2")
    call_run_script(project, "example")
    assert read_libraries(project) == {"avx2": "version 2"}
    call_run_script(project, "benchmark", ATEN_CPU_CAPABILITY="default")
    assert read_libraries(project) == {"default": "version 2"}


@pytest.mark.parametrize(("source", "pip_status"), [("#error", "0"), ("version 1", "1")])
def test_run_with_failed_build_or_install_exits_before_command(project, source, pip_status):
    (project / "csrc/bindings/op.cpp").write_text(source)
    result = call_run_script(project, "example", PIP_STATUS=pip_status)
    assert result.returncode != 0
    assert "ran " not in result.stdout
