"""Prints what is installed, and which kernels are in use."""

import platform

import torch

from . import __version__
from ._libraries import INSTRUCTION_SET, describe_cuda_build, get_cuda_error


def main() -> None:
    print(
        f"torch_paddle_ops {__version__}, torch {torch.__version__}, "
        f"Python {platform.python_version()}"
    )
    print(f"CPU instruction set: {INSTRUCTION_SET}, {torch.get_num_threads()} threads")
    print(f"CUDA kernels: {describe_cuda_build()}")
    for device in range(torch.cuda.device_count()):
        print(
            f"cuda:{device} ({torch.cuda.get_device_name(device)}): "
            f"{get_cuda_error(device) or 'ready'}"
        )


if __name__ == "__main__":
    main()
