"""Lists each library's sources, and builds them with ninja."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import ninja

from . import host
from .cuda import Toolkit, ToolkitUnavailableError, find_toolkit

# The CPU runs these kernels only in tests, so their compile time matters more than their speed.
_EMULATED_SOURCES = {
    host.CSRC / "bindings" / f"{name}.cpp"
    for name in ("depthwise", "direct_convolution", "resample")
}


@dataclass(frozen=True)
class Library:
    """`bindings`, which instantiate the loops, linked with the rest of the target's backend."""

    target: str  # an instruction set, or "cuda"
    bindings: Sequence[Path]
    path: Path


def get_package_library(target: str, directory: Path) -> Library:
    """The package's library for `target`, located in `directory`."""
    bindings = _find_sources("bindings") if target == "cuda" else _find_sources("bindings", "xpu")
    return Library(target, bindings, directory / f"_kernels_{target}.so")


def build_package(directory: Path, instruction_sets: Iterable[str], *, local: bool = False) -> None:
    """Builds these CPU libraries and CUDA's into `directory`, and removes all other libraries.

    If `find_toolkit(local=local)` fails, its error is written to _kernels_cuda.txt instead.
    """
    host.check_torch_version()
    libraries = [get_package_library(name, directory) for name in instruction_sets]
    try:
        toolkit, note = find_toolkit(local=local), ""
        libraries.insert(0, get_package_library("cuda", directory))  # the slowest goes first
    except ToolkitUnavailableError as error:
        toolkit, note = None, "\n".join(error.args)
        print(f"Building for the CPU only: {error}", file=sys.stderr)
    # A library left by an earlier build would be installed, and loaded, with the new Python code.
    for stale_path in set(directory.glob("_kernels_*")) - {library.path for library in libraries}:
        stale_path.unlink()
    build_libraries(libraries, toolkit)
    if note:
        (directory / "_kernels_cuda.txt").write_text(note, encoding="utf-8")


def build_libraries(libraries: Sequence[Library], toolkit: Toolkit | None = None) -> None:
    """Compiles what is out of date. A target's libraries share their objects, across calls too.

    The default `toolkit` builds for the same architectures as ./run does.
    """
    host.check_torch_version()
    if any(library.target == "cuda" for library in libraries):
        toolkit = toolkit or find_toolkit(local=True)
    host.OBJECT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with open(host.OBJECT_DIRECTORY / "build.ninja", "w") as file:
        writer = ninja.Writer(file)  # type: ignore[arg-type]  # its stub says str
        # Without `deps`: ninja would drop from that log the objects that this call leaves out.
        writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", "$out", depfile="$out.d")
        writer.rule(
            "link", f"$tool -shared $in -o $out {_format_command(host.TORCH_LIBRARIES)}", "$out"
        )
        declared_objects: set[str] = set()
        for library in libraries:
            _write_library_rules(
                library, toolkit if library.target == "cuda" else None, writer, declared_objects
            )
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    subprocess.check_call([Path(ninja.BIN_DIR) / "ninja", "-C", host.OBJECT_DIRECTORY, *jobs])


def _write_library_rules(
    library: Library, toolkit: Toolkit | None, writer: ninja.Writer, declared_objects: set[str]
) -> None:
    host_compiler = host.get_compile_command(
        ["-DUSE_CUDA"] if toolkit else host.INSTRUCTION_SETS[library.target]
    )
    binding_compiler, linker = (
        (toolkit.get_compile_command(), toolkit.get_link_command())
        if toolkit
        else (host_compiler, host.get_link_command())
    )
    compilers = {source.resolve(): binding_compiler for source in library.bindings} | {
        source: binding_compiler if source.suffix == ".cu" else host_compiler
        for source in _find_sources("core", "cuda" if toolkit else "cpu", "tensors")
    }
    for source in () if toolkit else compilers.keys() & _EMULATED_SOURCES:
        compilers[source] = host.get_compile_command(
            [*host.INSTRUCTION_SETS[library.target], "-O1"]
        )
    objects = []
    for source, tool in compilers.items():
        name = os.path.relpath(source, host.ROOT).replace("../", "up/")
        objects.append(output := f"{library.target}/{name}.o")
        if output not in declared_objects:
            declared_objects.add(output)
            writer.build(
                [output], "compile", [str(source)], variables={"tool": _format_command(tool)}
            )
    writer.build(
        [str(library.path.resolve())], "link", objects, variables={"tool": _format_command(linker)}
    )


def _find_sources(*directories: str) -> list[Path]:
    files = [
        path for directory in directories for path in sorted((host.CSRC / directory).rglob("*"))
    ]
    return [path for path in files if path.suffix in (".cpp", ".cu")]


def _format_command(arguments: list[str]) -> str:
    return ninja.escape(shlex.join(arguments))
