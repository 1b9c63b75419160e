"""The build: which toolkits it accepts, and what goes into a wheel. No real kernel is compiled."""

import inspect
import os
import re
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest
import torch
from packaging.requirements import Requirement
from torch.utils import cpp_extension

pytest.importorskip("ninja")

from kernel_build import cuda, host
from kernel_build.cuda import ToolkitUnavailableError, find_toolkit
from torch_paddle_ops._libraries import INSTRUCTION_SET

requires_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture(autouse=True)
def _reset_environment(monkeypatch, tmp_path):
    for name in ["CXX", "LDFLAGS", "CUDA_HOME", "TORCH_CUDA_ARCH_LIST", "PADDLE_OPS_CUDA"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(host, "OBJECT_DIRECTORY", tmp_path / "objects")


@pytest.fixture
def fake_nvcc(monkeypatch, tmp_path):
    def install(
        release="12.6", compile_action="true", shell="/bin/sh", capabilities="50 61 70 75 80 86 90"
    ):
        path = tmp_path / "toolkit" / "bin" / "nvcc"
        path.parent.mkdir(parents=True)
        path.write_text(f"""#!{shell}
case "$*" in
  --version) echo "Cuda compilation tools, release {release}, V{release}.1" ;;
  --list-gpu-code) printf 'sm_%s\\n' {capabilities} ;;
  *) {compile_action} ;;
esac""")
        path.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(path.parents[1]))

    return install


def mock_gpus(monkeypatch, capabilities):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capabilities))
    monkeypatch.setattr(torch.cuda, "device_count", capabilities.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)


@pytest.mark.parametrize(
    ("nvcc", "cause"),
    [
        ({"release": "11.8"}, "release 11.8, which is older than 12.4"),
        ({"release": "12.2"}, "release 12.2, which is older than 12.4"),
        ({"release": "none"}, "does not report its version"),
        ({"shell": "/no/such/loader"}, "No such file"),
        (
            {"compile_action": "echo In file; echo '#error unsupported GNU'; exit 1"},
            "unsupported GNU",
        ),
        ({"compile_action": "case $* in *-shared*) echo no cudart; exit 1; esac"}, "no cudart"),
        ({"compile_action": "exit 139"}, "status 139"),
    ],
)
def test_find_toolkit_unusable_nvcc_reports_path_and_cause(fake_nvcc, nvcc, cause):
    fake_nvcc(**nvcc)
    with pytest.raises(ToolkitUnavailableError, match=f"toolkit/bin/nvcc .*{cause}.*set CUDA_HOME"):
        find_toolkit()


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ("", "sm_75 sm_80 sm_90 compute_80"),
        ("8.6;9.0a+PTX", "sm_86 sm_90a compute_90a"),
        ("5.0 6.1 7.0 9.0 12.0+PTX", "sm_70 sm_90"),
        ("Ampere", "sm_80 sm_86 compute_86"),
        ("Pascal;Turing 8.0;Ampere+PTX", "sm_75 compute_75 sm_80 sm_86 compute_86"),
        ("Hopper;Blackwell;Rubin", "sm_90 compute_90"),
        ("Common", "sm_75 sm_80 sm_90 compute_80"),
        ("All", "sm_70 sm_75 sm_80 sm_86 sm_90 compute_90"),
    ],
)
def test_find_toolkit_unsupported_architectures_are_skipped(
    fake_nvcc, monkeypatch, requested, expected
):
    fake_nvcc()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    assert find_toolkit().architectures == expected.split()


def test_find_toolkit_architecture_names_match_torch(fake_nvcc, monkeypatch):
    fake_nvcc(capabilities=" ".join(map(str, range(70, 200))))
    get_torch_flags = cpp_extension._get_cuda_arch_flags
    names = re.findall(r"""\(['"]([A-Z][\w+]+)['"], ['"]\d""", inspect.getsource(get_torch_flags))
    assert {"Ampere", "Blackwell+Tegra"} <= set(names)
    for name in names:
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", name)
        expected = {flag.rpartition("code=")[2] for flag in get_torch_flags()}
        if all(int(arch.partition("_")[2]) < cuda.MIN_COMPUTE_CAPABILITY for arch in expected):
            with pytest.raises(ToolkitUnavailableError, match=re.escape(f"was {name},")):
                find_toolkit()
        else:
            assert set(find_toolkit().architectures) == expected


@pytest.mark.parametrize("keyword", ["native", "Auto"])
@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        pytest.param([], "sm_75 sm_80 sm_90 compute_80", id="no_gpu"),
        pytest.param([(9, 0), (7, 5), (9, 0)], "sm_75 sm_90 compute_90", id="mixed_gpus"),
        pytest.param([(12, 0)], "sm_90 compute_90", id="gpu_newer_than_nvcc"),
        pytest.param([(6, 1), (8, 6)], "sm_86 compute_86", id="one_unsupported_gpu"),
    ],
)
def test_find_toolkit_native_selects_visible_gpus(
    fake_nvcc, monkeypatch, keyword, capabilities, expected
):
    fake_nvcc()
    mock_gpus(monkeypatch, capabilities)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", keyword)
    assert find_toolkit().architectures == expected.split()


@pytest.mark.parametrize(
    ("capabilities", "requested", "expected"),
    [
        pytest.param([(8, 6)], "", "sm_86", id="one_gpu"),
        pytest.param([(9, 0), (7, 5), (9, 0)], "", "sm_75 sm_90", id="mixed_gpus"),
        pytest.param([(12, 0)], "", "sm_90 compute_90", id="gpu_newer_than_nvcc"),
        pytest.param([(9, 0)], "8.0", "sm_80", id="requested_with_gpu"),
        pytest.param([], "8.0", "sm_80", id="requested_without_gpu"),
    ],
)
def test_find_toolkit_local_selects_requested_or_visible_architectures(
    fake_nvcc, monkeypatch, capabilities, requested, expected
):
    fake_nvcc()
    mock_gpus(monkeypatch, capabilities)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    assert find_toolkit(local=True).architectures == expected.split()


def test_find_toolkit_local_without_gpu_or_with_cuda_disabled_raises(fake_nvcc, monkeypatch):
    fake_nvcc()
    mock_gpus(monkeypatch, [])
    with pytest.raises(ToolkitUnavailableError, match="no GPU"):
        find_toolkit(local=True)
    mock_gpus(monkeypatch, [(9, 0)])
    monkeypatch.setenv("PADDLE_OPS_CUDA", "0")
    with pytest.raises(ToolkitUnavailableError, match="PADDLE_OPS_CUDA was 0"):
        find_toolkit(local=True)


def test_native_instruction_set_on_this_machine_matches_loaded_library():
    assert host.get_native_instruction_sets()[-1] == INSTRUCTION_SET


@pytest.mark.skipif("avx2" not in host.INSTRUCTION_SETS, reason="needs x86-64")
@pytest.mark.parametrize(
    ("features", "requested", "expected"),
    [
        ("sse2 avx", "", "default"),
        ("avx2 fma f16c avx512f", "", "default avx2"),
        ("avx2 fma f16c avx512f avx512vl avx512bw avx512dq", "", "default avx2 avx512"),
        ("avx2 fma f16c avx512f avx512vl avx512bw avx512dq", "avx2", "default avx2"),
        ("avx2 fma f16c", "invalid", "default avx2"),
    ],
)
def test_native_instruction_sets_follow_cpu_features_and_environment(
    monkeypatch, tmp_path, features, requested, expected
):
    (tmp_path / "cpuinfo").write_text(f"flags\t: {features}\n")
    monkeypatch.setattr(host, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", requested)
    assert host.get_native_instruction_sets() == expected.split()


def test_find_toolkit_without_supported_architecture_raises(fake_nvcc, monkeypatch):
    fake_nvcc()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.1")
    with pytest.raises(
        ToolkitUnavailableError, match=r"was 6\.1.* only for 7\.0 7\.5 8\.0 8\.6 9\.0"
    ):
        find_toolkit()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "sm_90")
    with pytest.raises(SystemExit, match=r"write entries like 8\.0"):
        find_toolkit()


@requires_nvcc
def test_find_toolkit_cxx_with_flags_reaches_nvcc(monkeypatch, tmp_path):
    probe = tmp_path / "probe.cu"
    probe.write_text('static_assert(sizeof(WORDS) == sizeof("a, b") && _REENTRANT);')
    monkeypatch.setattr(cuda, "_PROBE_SOURCE", probe)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    monkeypatch.setenv("CXX", """env c++ -pthread '-DWORDS="a, b"'""")
    assert find_toolkit().architectures == ["sm_80"]


@requires_nvcc
def test_find_toolkit_unsupported_host_compiler_raises(monkeypatch):
    monkeypatch.setenv("CXX", "g++ -U__GNUC__ -D__GNUC__=99")
    with pytest.raises(ToolkitUnavailableError, match=r"unsupported GNU version.*CXX"):
        find_toolkit()


def test_cxx_command_missing_compiler_exits(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler -pthread")
    with pytest.raises(SystemExit, match="'no-such-compiler' was not found") as raised:
        host.get_cxx_command()
    assert "apt" not in str(raised.value)


@pytest.mark.parametrize("version", ["2.10.0a0+git1234567", "2.10.0.dev20251101+cu128", "3.0.0"])
def test_torch_version_check_before_2_10_exits(monkeypatch, tmp_path, version):
    monkeypatch.setattr(host, "_TORCH_DIRECTORY", tmp_path)
    (tmp_path / "version.py").write_text(f"__version__ = {version!r}")
    host.check_torch_version()
    (tmp_path / "version.py").write_text("__version__ = '2.9.1'")
    with pytest.raises(SystemExit, match=r"Found torch 2\.9\.1"):
        host.check_torch_version()


def run_backend(directory, hook):
    """Calls setuptools as pip does, without the directory on sys.path."""
    code = f"import sys; del sys.path[0]; from setuptools.build_meta import *; {hook}('dist')"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=directory, capture_output=True, text=True
    )
    return result.returncode, result.stdout + result.stderr


@pytest.fixture(scope="module")
def source_distribution(tmp_path_factory):
    """The project with one line in place of its kernels."""
    directory = tmp_path_factory.mktemp("project")
    for name in ["kernel_build", "torch_paddle_ops"]:
        ignore = shutil.ignore_patterns("_kernels_*")
        shutil.copytree(host.ROOT / name, directory / name, ignore=ignore)
    for name in ["setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"]:
        shutil.copy(host.ROOT / name, directory)
    (directory / "csrc" / "bindings").mkdir(parents=True)
    (directory / "csrc" / "bindings" / "one.cpp").write_text("int one() { return 1; }\n")
    status, output = run_backend(directory, "build_sdist")
    assert status == 0, output
    return next(directory.glob("dist/*.tar.gz"))


@pytest.fixture
def project(source_distribution, tmp_path):
    subprocess.check_call(["tar", "xf", source_distribution, "-C", tmp_path])
    return next(tmp_path.glob("torch_paddle_ops-*"))


def build_wheel(project):
    status, output = run_backend(project, "build_wheel")
    assert status == 0, output
    return zipfile.ZipFile(next(project.glob("dist/*.whl")))


def list_libraries(wheel):
    return {name.partition("/_kernels_")[2] for name in wheel.namelist()} - {""}


@requires_nvcc
def test_wheel_with_and_without_usable_nvcc_has_expected_libraries(project, fake_nvcc, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    monkeypatch.setenv("PADDLE_OPS_SKIP_BUILD", "1")  # which applies only to editable installs
    cpu_libraries = {f"{name}.so" for name in host.INSTRUCTION_SETS}
    with build_wheel(project) as wheel:
        assert "-py3-none-linux_" in wheel.filename
        assert list_libraries(wheel) == cpu_libraries | {"cuda.so"}
        modules = {os.path.relpath(path, project) for path in project.glob("torch*ops/**/*.py")}
        assert {name for name in wheel.namelist() if name.endswith(".py")} == modules
        (metadata,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        torch_versions = Requirement(
            message_from_bytes(wheel.read(metadata))["Requires-Dist"]
        ).specifier
        assert torch_versions.contains("2.10.0a0+git1234567", prereleases=True)
        assert not torch_versions.contains("2.9.1")
    fake_nvcc(release="12.0")
    with build_wheel(project) as wheel:
        assert list_libraries(wheel) == cpu_libraries | {"cuda.txt"}
        wheel.extractall(project / "installed")
    command = [sys.executable, "-m", "torch_paddle_ops"]
    report = subprocess.check_output(command, cwd=project / "installed", text=True)
    assert "nvcc is release 12.0, which is older than 12.4" in report


@requires_nvcc
def test_wheel_cuda_source_error_fails_build(project, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    (project / "csrc" / "cuda").mkdir()
    (project / "csrc" / "cuda" / "invalid.cu").write_text("#error source error\n")
    status, output = run_backend(project, "build_wheel")
    assert status != 0
    assert "source error" in output
