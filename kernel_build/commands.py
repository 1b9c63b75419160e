"""The setuptools commands that put the libraries into a wheel or an editable install."""

import os
from pathlib import Path

from setuptools import Distribution
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

from .host import INSTRUCTION_SETS, PACKAGE
from .libraries import build_package


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildKernels(build_ext):
    def run(self) -> None:
        if self.inplace and os.environ.get("PADDLE_OPS_SKIP_BUILD") == "1":
            return  # ./run builds the libraries itself, concurrently with pip
        build_package(self._get_output_directory(), INSTRUCTION_SETS)

    def get_output_mapping(self) -> dict[str, str]:
        """For a strict editable install, which links to each file."""
        files = self._get_output_directory().glob("_kernels_*")
        return {str(Path(self.build_lib, PACKAGE, file.name)): str(file) for file in files}

    def get_outputs(self) -> list[str]:
        return list(self.get_output_mapping())

    def _get_output_directory(self) -> Path:
        return Path(PACKAGE) if self.inplace else Path(self.build_lib, PACKAGE)


class PythonAgnosticWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]
