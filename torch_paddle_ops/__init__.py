"""PaddlePaddle's prelu, lerp, elementwise_pow and short-row reductions as fast PyTorch ops."""

import torch

__version__ = "0.3.0.dev0"

# By its numbers alone: a source build of 2.10 calls itself 2.10.0a0, which sorts before 2.10.
if [int(part) for part in torch.__version__.split(".")[:2]] < [2, 10]:
    raise ImportError(
        f"torch_paddle_ops needs torch 2.10 or newer, not {torch.__version__}: pip install -U torch"
    )

from . import functional, nn, xpu
from .comparison import compare
from .conversion import convert, revert
from .fusion import fuse
from .porting import load_paddle, read_paddle

__all__ = [
    "compare",
    "convert",
    "functional",
    "fuse",
    "load_paddle",
    "nn",
    "read_paddle",
    "revert",
    "xpu",
]
