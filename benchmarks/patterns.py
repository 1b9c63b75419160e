"""Times a training step of each fusion pattern under `fuse` on a GPU, against eager PyTorch.

The roofline is the time of torch.neg on the bytes that the fused kernels must move. A pattern that
starts at a convolution's bias is timed with that layer, whose own time is then subtracted.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d, StochasticDepth

from torch_paddle_ops import fuse
from torch_paddle_ops.ops.fast_path import has_kernels

from .common.options import make_parser
from .common.results import Row, describe_run, format_table, save_json
from .ops.measurement import measure_device_seconds, release_cached_memory

CHANNEL_COUNT = 96
SHAPE = 192, CHANNEL_COUNT, 56, 60


class Pattern(NamedTuple):
    build: Callable[[], nn.Module]
    pass_count: float  # the bytes that forward and backward move, over those of the input
    input_count: int = 1
    has_convolution: bool = False


class DropPath(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = nn.Sequential(make_batch_norm(), StochasticDepth(0.2, "row"))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.branch(x) + residual


class GlobalLayerNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = map(nn.Parameter, torch.rand(2, 1, CHANNEL_COUNT, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean((1, 2, 3), keepdim=True)
        variance = (x - mean).pow(2).mean((1, 2, 3), keepdim=True)
        return self.weight * (x - mean) / torch.sqrt(variance + 1e-8) + self.bias


def make_chain(*builders: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(*(build() for build in builders))


make_batch_norm = partial(nn.BatchNorm2d, CHANNEL_COUNT)
make_convolution = partial(nn.Conv2d, CHANNEL_COUNT, CHANNEL_COUNT, 1)
ACTIVATIONS = {
    "PReLU": partial(nn.PReLU, CHANNEL_COUNT),
    **{name: getattr(nn, name) for name in ("ReLU6", "Hardswish", "SiLU", "GELU", "ELU")},
    "tanh GELU": partial(nn.GELU, "tanh"),
}
PATTERNS = {
    **{
        f"batch norm → {name}": Pattern(make_chain(make_batch_norm, build), 8)
        for name, build in ACTIVATIONS.items()
    },
    "ReLU → batch norm": Pattern(make_chain(nn.ReLU, make_batch_norm), 8),
    "batch norm → drop-path → sum": Pattern(DropPath, 9, input_count=2),
    "frozen batch norm → ReLU": Pattern(
        make_chain(partial(FrozenBatchNorm2d, CHANNEL_COUNT), nn.ReLU), 5
    ),
    "global layer norm": Pattern(GlobalLayerNorm, 8),
    "bias → LeakyReLU": Pattern(
        make_chain(make_convolution, partial(nn.LeakyReLU, 0.2, True)), 5, has_convolution=True
    ),
    "max pool 3×3, stride 2": Pattern(make_chain(partial(nn.MaxPool2d, 3, 2, 1)), 2.5),
    "average pool 2×2": Pattern(make_chain(partial(nn.AvgPool2d, 2)), 2.5),
    "bilinear × 2": Pattern(make_chain(partial(nn.Upsample, None, 2, "bilinear")), 10),
    "nearest × 2": Pattern(make_chain(partial(nn.Upsample, None, 2)), 10),
}


def measure_step(model: nn.Module, inputs: list[Tensor]) -> float:
    parameters = [each for each in model.parameters() if each.requires_grad]
    grad_output = torch.randn_like(model(*inputs).detach())

    def run_step() -> tuple[Tensor, ...]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(model(*leaves), [*leaves, *parameters], grad_output)

    return measure_device_seconds([run_step] * 2)


def measure_pattern(
    pattern: Pattern, dtype: torch.dtype, memory_format: torch.memory_format
) -> Row:
    model = pattern.build().to("cuda", dtype, memory_format=memory_format)
    x = torch.empty(SHAPE, dtype=dtype, device="cuda", memory_format=memory_format).normal_()
    inputs = [x.clone().requires_grad_() for _ in range(pattern.input_count)]
    pass_seconds = measure_device_seconds([partial(torch.neg, x)] * 4) / 2
    layer_seconds = 0.0
    if pattern.has_convolution:
        layer = make_convolution(bias=False).to("cuda", dtype, memory_format=memory_format)
        layer_seconds = measure_step(layer, inputs)
    eager_seconds = measure_step(copy.deepcopy(model), inputs) - layer_seconds
    seconds = measure_step(fuse(model, cuda_graphs=False), inputs) - layer_seconds
    return {
        "seconds": seconds,
        "eager": eager_seconds,
        "roofline": pattern.pass_count * pass_seconds,
    }


def main() -> None:
    parser = make_parser("benchmarks.patterns", __doc__)
    parser.add_argument("--select", default="", help="a part of the names of the patterns to run")
    options = parser.parse_args()
    if options.device != "cuda" or not has_kernels(torch.ones(1, device="cuda")):
        parser.error("this benchmark needs a GPU and the CUDA kernels")
    conditions = {
        "bfloat16, channels-last": (torch.bfloat16, torch.channels_last),
        "bfloat16, contiguous": (torch.bfloat16, torch.contiguous_format),
        "float32, channels-last": (torch.float32, torch.channels_last),
    }
    results = describe_run("benchmarks.patterns", "cuda") | {"summary": [], "rows": []}
    for name in filter(lambda name: options.select in name, PATTERNS):
        rows = {key: measure_pattern(PATTERNS[name], *each) for key, each in conditions.items()}
        ratios = {key: row["seconds"] / row["roofline"] for key, row in rows.items()}
        speedup = min(row["eager"] / row["seconds"] for row in rows.values())
        results["summary"].append({"pattern": name, **ratios, "least speedup": speedup})
        results["rows"] += [{"pattern": name, "conditions": key} | rows[key] for key in rows]
        save_json(results, options.output_directory / "patterns-cuda.json")
        release_cached_memory("cuda")
    print(format_table(results["summary"]))


if __name__ == "__main__":
    main()
