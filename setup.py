"""Delegates the kernel build to kernel_build."""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parent))  # pip omits it from sys.path

from kernel_build.commands import BinaryDistribution, BuildKernels, PythonAgnosticWheel

setup(
    distclass=BinaryDistribution,
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": PythonAgnosticWheel},
)
