"""The C++ compiler, and the flags of each CPU instruction set."""

import importlib.util
import os
import platform
import runpy
import shlex
import shutil
from pathlib import Path


def _find_torch_directory() -> Path:
    """Does not import torch, since ./run compiles while pip installs torch's dependencies."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("The build needs torch 2.10 or newer: pip install torch")
    return Path(spec.origin).parent


PACKAGE = "torch_paddle_ops"
ROOT = Path(__file__).resolve().parents[1]
CSRC = ROOT / "csrc"
# pip's build directory is new each time, which would make every install a full build.
OBJECT_DIRECTORY = ROOT / "build" / "objects"
_TORCH_DIRECTORY = _find_torch_directory()
_CPU_INFO = Path("/proc/cpuinfo")

LANGUAGE_FLAGS = [
    *("-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000"),
    *(f"-I{CSRC}", "-isystem", str(_TORCH_DIRECTORY / "include")),
]
CODE_FLAGS = ["-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
TORCH_LIBRARIES = [f"-L{_TORCH_DIRECTORY / 'lib'}", "-ltorch_cpu"]
# Contraction is off so that only explicit calls produce fused multiply-adds.
_CPU_FLAGS = ["-ffp-contract=off", "-fno-math-errno", "-ftree-vectorize", "-Wno-psabi"]

_AVX2_FLAGS = ["-mavx2", "-mfma", "-mf16c"]
_AVX512_FLAGS = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
INSTRUCTION_SETS: dict[str, list[str]] = {"default": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = _AVX2_FLAGS
    INSTRUCTION_SETS["avx512"] = _AVX2_FLAGS + _AVX512_FLAGS


def get_native_instruction_sets() -> list[str]:
    """The instruction set that the package will load here, preceded by all lower ones."""
    names = list(INSTRUCTION_SETS)
    if (requested := os.environ.get("ATEN_CPU_CAPABILITY", "")) in names:
        return names[: names.index(requested) + 1]
    supported_flags = {f"-m{feature}" for feature in _CPU_INFO.read_text().split()}
    return [name for name in names if supported_flags.issuperset(INSTRUCTION_SETS[name])]


def _split_variable(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def get_cxx_command() -> list[str]:
    """CXX may hold a launcher and flags too, as in `ccache g++ -pthread`."""
    arguments = _split_variable("CXX") or ["c++"]
    if not (program := shutil.which(arguments[0])):
        raise SystemExit(
            f"The C++ compiler {arguments[0]!r} was not found. torch_paddle_ops builds on Linux "
            "with GCC 12 or newer: install that, or set CXX to a C++20 compiler."
        )
    return [os.path.abspath(program), *arguments[1:]]


def get_compile_command(flags: list[str]) -> list[str]:
    return [
        *get_cxx_command(),
        *LANGUAGE_FLAGS,
        *CODE_FLAGS,
        *_CPU_FLAGS,
        *flags,
        *_split_variable("CXXFLAGS"),
    ]


def get_link_command() -> list[str]:
    return [*get_cxx_command(), *_split_variable("LDFLAGS")]


def check_torch_version() -> None:
    version = runpy.run_path(str(_TORCH_DIRECTORY / "version.py"))["__version__"]
    # Compare only major and minor: a source build, such as 2.10.0a0+git…, sorts before 2.10.
    if [int(number) for number in version.split(".")[:2]] < [2, 10]:
        raise SystemExit(
            f"Found torch {version}, but 2.10 or newer is needed: pip install -U torch"
        )
