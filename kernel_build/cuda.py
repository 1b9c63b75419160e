"""Finds nvcc, chooses the GPU architectures, and checks both with a probe program."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import host

MIN_TOOLKIT_VERSION = (12, 4)  # 12.0 to 12.2 crash on the kernels
MIN_COMPUTE_CAPABILITY = 70  # __grid_constant__ needs it

_NVCC_FLAGS = ["-DUSE_CUDA", "-fmad=false", "--expt-relaxed-constexpr", "-Xfatbin=-compress-all"]
_PROBE_SOURCE = Path(__file__).with_name("probe.cu")
# The names that torch.utils.cpp_extension accepts in TORCH_CUDA_ARCH_LIST.
_NAMED_ARCHITECTURES = {
    "Kepler": "3.5+PTX",
    "Kepler+Tesla": "3.7",
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
    "Rubin": "10.7+PTX",
}


class ToolkitUnavailableError(Exception):
    """The CUDA kernels cannot be built. `args` holds the cause and a suggested fix."""

    def __str__(self) -> str:
        return "{}. To get the CUDA kernels, {}.".format(*self.args)


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    architectures: list[str]  # such as sm_90 for machine code and compute_90 for PTX

    def get_compile_command(self) -> list[str]:
        return [
            *self._get_nvcc_command(host.get_cxx_command()),
            *("-x", "cu", *host.LANGUAGE_FLAGS, *_NVCC_FLAGS),
            *map(_get_gencode_flag, self.architectures),
            "-Xcompiler=" + ",".join(host.CODE_FLAGS),
            f"-DPADDLE_OPS_ARCHITECTURES={' '.join(self.architectures)}",
        ]

    def get_link_command(self) -> list[str]:
        """Links with nvcc, which finds its toolkit's static runtime."""
        # A direct call into libtorch_cuda would otherwise fail only when loaded on a GPU machine.
        return [
            *self._get_nvcc_command(host.get_link_command()),
            "-Xlinker=--exclude-libs=ALL,--no-undefined,-s",
        ]

    def _get_nvcc_command(self, command: list[str]) -> list[str]:
        wrapper = _write_wrapper_script(command)
        return [self.nvcc, "-ccbin", str(wrapper), "-Wno-deprecated-gpu-targets"]


def find_toolkit(*, local: bool = False) -> Toolkit:
    """Returns a toolkit that builds the probe with CXX, or raises ToolkitUnavailableError.

    With `local`, the architectures default to those of the visible GPUs, and there must be one.
    """
    if os.environ.get("PADDLE_OPS_CUDA") == "0":
        raise ToolkitUnavailableError("PADDLE_OPS_CUDA was 0 at install", "unset PADDLE_OPS_CUDA")
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if local and not requested and not _get_gpu_capabilities():
        raise ToolkitUnavailableError(
            "torch saw no GPU when ./run built the kernels", "make a GPU visible"
        )
    min_version = "{}.{}".format(*MIN_TOOLKIT_VERSION)
    suggested_fix = f"set CUDA_HOME to a complete toolkit of CUDA {min_version} or newer"
    directories = [os.environ["CUDA_HOME"] + "/bin"] if os.environ.get("CUDA_HOME") else []
    path = os.pathsep.join([*directories, *os.get_exec_path(), "/usr/local/cuda/bin"])
    if not (nvcc := shutil.which("nvcc", path=path)):
        raise ToolkitUnavailableError("nvcc was not found at install", suggested_fix)
    nvcc = os.path.abspath(nvcc)
    try:
        release = re.search(r"release (\d+)\.(\d+)", _run_command([nvcc, "--version"]))
        if not release:
            raise ToolkitUnavailableError(f"{nvcc} does not report its version", suggested_fix)
        if (int(release[1]), int(release[2])) < MIN_TOOLKIT_VERSION:
            raise ToolkitUnavailableError(
                f"{nvcc} is {release[0]}, which is older than {min_version}", suggested_fix
            )
        toolkit = Toolkit(nvcc, _select_architectures(nvcc, requested, local))
        _build_probe(toolkit)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ToolkitUnavailableError(
            f"{nvcc} cannot build the probe program with {shlex.join(host.get_cxx_command())} "
            f"({_get_error_line(error)})",
            f"{suggested_fix}, and CXX to a C++20 compiler that it supports",
        ) from error
    return toolkit


def _build_probe(toolkit: Toolkit) -> None:
    with tempfile.TemporaryDirectory() as directory:
        object_path = f"{directory}/probe.o"
        _run_command([*toolkit.get_compile_command(), "-c", str(_PROBE_SOURCE), "-o", object_path])
        arguments = ["-shared", object_path, "-o", f"{directory}/probe.so", *host.TORCH_LIBRARIES]
        _run_command([*toolkit.get_link_command(), *arguments])


def _run_command(command: list[str]) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")


def _get_error_line(error: OSError | subprocess.CalledProcessError) -> str:
    lines = (getattr(error, "output", "").strip() or str(error)).splitlines()
    return next((line for line in lines if re.search("error|fatal", line)), lines[0]).strip()


def _write_wrapper_script(command: list[str]) -> Path:
    """-ccbin takes no arguments. The script's name is a hash of `command`, to trigger rebuilds."""
    script = f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'
    path = host.OBJECT_DIRECTORY / f"host-{hashlib.sha256(script.encode()).hexdigest()[:12]}"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script)
    path.chmod(0o755)
    return path


def _select_architectures(nvcc: str, requested: list[str], local: bool) -> list[str]:
    known = map(int, re.findall(r"sm_(\d+)", _run_command([nvcc, "--list-gpu-code"])))
    supported = sorted({capability for capability in known if capability >= MIN_COMPUTE_CAPABILITY})
    if local and not requested:
        # PTX can cost another front-end run, and only a GPU that nvcc does not list needs it.
        gpus = sorted(_get_gpu_capabilities())
        requested = [str(gpu / 10) for gpu in gpus] if set(gpus) <= set(supported) else ["native"]
    names = [name for entry in requested or ["Common"] for name in _expand_entry(entry, supported)]
    if not names:
        raise ToolkitUnavailableError(
            f"TORCH_CUDA_ARCH_LIST was {' '.join(requested)}, but {nvcc} can build the kernels "
            f"only for {' '.join(str(capability / 10) for capability in supported)}",
            "set TORCH_CUDA_ARCH_LIST to some of those",
        )
    return list(dict.fromkeys(names))


def _expand_entry(entry: str, supported: list[int]) -> list[str]:
    """The architectures for one entry of TORCH_CUDA_ARCH_LIST, limited to `supported`."""
    name = entry.removesuffix("+PTX")
    # Auto, All and Common are the keywords of torch's CMake build.
    if name in ("native", "Auto") and _get_gpu_capabilities():
        return _add_ptx(_get_native_capabilities(supported))
    if name == "All":
        return _add_ptx(supported)
    if name in ("native", "Auto", "Common"):
        # Machine code also runs on the later GPUs of its major version, and PTX on all later ones.
        return [f"sm_{n}" for n in (75, 80, 90, 100, 120) if n in supported] + ["compute_80"]
    if name in _NAMED_ARCHITECTURES:
        versions = (_NAMED_ARCHITECTURES[name] + entry.removeprefix(name)).split()
        return [arch for version in versions for arch in _expand_entry(version, supported)]
    match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)*", entry)
    if not match:
        raise SystemExit(
            f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries like 8.0 or 9.0+PTX, or one of "
            f"native, {', '.join(_NAMED_ARCHITECTURES)}"
        )
    # Container images set one long list for everything that is built in them.
    if (capability := int(match[1] + match[2])) not in supported:
        return []
    return [
        f"{kind}_{capability}{match[3]}" for kind in (["sm", "compute"] if match[4] else ["sm"])
    ]


def _get_native_capabilities(supported: list[int]) -> list[int]:
    """For each visible GPU, the newest entry of `supported` that is not newer than the GPU."""
    capabilities = set()
    for gpu in _get_gpu_capabilities():
        capabilities.update([capability for capability in supported if capability <= gpu][-1:])
    return sorted(capabilities)


def _get_gpu_capabilities() -> set[int]:
    """The compute capabilities of the visible GPUs, such as 86 for 8.6."""
    import torch  # a CPU build must work before torch's dependencies are installed

    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    versions = map(torch.cuda.get_device_capability, range(device_count))
    return {10 * major + minor for major, minor in versions}


def _add_ptx(capabilities: list[int]) -> list[str]:
    """Machine code for each of the sorted `capabilities`, and PTX for the last."""
    return [f"sm_{n}" for n in capabilities] + [f"compute_{n}" for n in capabilities[-1:]]


def _get_gencode_flag(architecture: str) -> str:
    """Architectures from 8.0 on share the PTX of 8.0 or 9.0, which saves nvcc front-end runs."""
    kind, capability = architecture.split("_")
    if kind == "sm" and capability.isdigit() and int(capability) >= 80:
        capability = "90" if int(capability) >= 90 else "80"
    return f"-gencode=arch=compute_{capability},code={architecture}"
