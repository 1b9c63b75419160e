"""Builds the libraries of the given targets in the source tree."""

import argparse
import subprocess

from . import host
from .cuda import ToolkitUnavailableError, find_toolkit
from .libraries import build_libraries, build_package, get_package_library


def main(arguments: list[str] | None = None) -> None:
    native_sets = host.get_native_instruction_sets()
    aliases = {
        "native": native_sets[-1:],
        "supported": native_sets,
        "cpu": list(host.INSTRUCTION_SETS),
    }
    parser = argparse.ArgumentParser("python -m kernel_build", description=__doc__)
    parser.add_argument(
        "targets",
        nargs="+",
        choices=[*host.INSTRUCTION_SETS, "cuda", *aliases],
        help="native is the instruction set in use; supported adds the lower ones; cpu is all",
    )
    parser.add_argument(
        "--local",
        action="store_true",
        help="also build for the visible GPUs, if any, and remove the libraries of other targets",
    )
    options = parser.parse_args(arguments)
    targets = dict.fromkeys(name for key in options.targets for name in aliases.get(key, [key]))
    directory = host.ROOT / host.PACKAGE
    try:
        if options.local:
            build_package(directory, [name for name in targets if name != "cuda"], local=True)
        else:
            toolkit = find_toolkit() if "cuda" in targets else None
            build_libraries([get_package_library(name, directory) for name in targets], toolkit)
    except (ToolkitUnavailableError, subprocess.CalledProcessError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
