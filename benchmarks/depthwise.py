"""Times forward plus both gradients of random depthwise layers on a GPU.

The baseline is PyTorch's faster memory format. The roofline is the longer of the memory traffic's
time and that of the multiply-adds at the GPU's peak float32 rate.
"""

import math
import random
from collections import defaultdict
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_paddle_ops.ops.convolution import depthwise
from torch_paddle_ops.ops.convolution.options import Options
from torch_paddle_ops.ops.fast_path import has_kernels
from torch_paddle_ops.ops.reformat import copy_to_channels_last

from .common.options import make_parser
from .common.results import Row, describe_run, format_table, save_json
from .ops.measurement import measure_device_seconds, release_cached_memory

KERNEL_SIZES = [*[(3, 3)] * 5, (5, 5), (5, 5), (7, 7), (1, 3), (5, 1), (3,), (3,), (7,)]
FLOAT32_LANES_PER_SM = 128


class Layer(NamedTuple):
    shape: tuple[int, ...]
    kernel_size: tuple[int, ...]
    stride: int
    dilation: int
    has_bias: bool
    dtype: str


def draw_layer(generator: random.Random) -> Layer:
    kernel_size = generator.choice(KERNEL_SIZES)
    channel_count = round(2 ** generator.uniform(4, 10))
    if generator.random() < 0.85:
        channel_count = channel_count // 8 * 8
    exponents = (3, 7) if len(kernel_size) == 2 else (8, 14)
    sizes = [round(2 ** generator.uniform(*exponents)) for _ in kernel_size]
    sample_count = math.ceil(2 ** generator.uniform(24, 27) / channel_count / math.prod(sizes))
    return Layer(
        *((sample_count, channel_count, *sizes), kernel_size),
        stride=generator.choice([1, 1, 1, 2]),
        dilation=generator.choice([1, 1, 1, 2, 4]),
        has_bias=generator.random() < 0.3,
        dtype=generator.choice(["float16", "bfloat16", "float32"]),
    )


def measure_layer(layer: Layer) -> Row:
    rank, dtype, channel_count = len(layer.kernel_size), getattr(torch, layer.dtype), layer.shape[1]
    padding = [layer.dilation * (size // 2) for size in layer.kernel_size]
    options = Options([layer.stride] * rank, padding, [layer.dilation] * rank)
    x = torch.randn(layer.shape, dtype=dtype, device="cuda")
    shapes = [(channel_count, 1, *layer.kernel_size), (channel_count,)][: 1 + layer.has_bias]
    parameters = [torch.randn(shape, device="cuda") for shape in shapes]
    grad_output = x.new_empty(*x.shape[:2], *options.get_output_sizes(x, parameters[0])).normal_()

    def run_pytorch(x: Tensor, *parameters: Tensor) -> Tensor:
        weight, bias, *_ = *(each.to(dtype) for each in parameters), None
        return torch.convolution(x, weight, bias, *options[:3], False, [0] * rank, channel_count)

    def run_kernels(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return depthwise.convolve(x, weight, bias, *options)

    def run_step(convolve: Any, x: Tensor, grad_output: Tensor) -> Any:
        leaves = [each.detach().requires_grad_() for each in (x, *parameters)]
        return torch.autograd.grad(convolve(*leaves), leaves, grad_output)

    def measure(*arguments: Any) -> float:
        return measure_device_seconds([partial(run_step, *arguments)] * 2)

    channels_last = [copy_to_channels_last(each, dtype) for each in (x, grad_output)]
    source, target = x.new_empty(2, (3 * x.numel() + 2 * grad_output.numel()) // 512 * 256)
    memory_seconds = measure_device_seconds([partial(torch.neg, source.normal_(), out=target)] * 2)
    gpu = torch.cuda.get_device_properties()
    rate = gpu.multi_processor_count * FLOAT32_LANES_PER_SM * gpu.clock_rate * 1e3
    arithmetic_seconds = 3 * grad_output.numel() * math.prod(layer.kernel_size) / rate
    return layer._asdict() | {
        "seconds": measure(run_kernels, *channels_last),
        "pytorch": min(measure(run_pytorch, *each) for each in ((x, grad_output), channels_last)),
        "roofline": max(memory_seconds, arithmetic_seconds),
    }


def summarize(rows: list[Row]) -> list[Row]:
    groups = defaultdict(list, all=rows)
    for row in rows:
        sizes, is_odd = row["kernel_size"], row["shape"][1] % 8 != 0
        kind = "one line of taps" if math.prod(sizes) == max(sizes) else "{}×{}".format(*sizes)
        groups["channels no multiple of 8" if is_odd else kind].append(row)
    return [
        {
            "layers": name,
            "count": len(members),
            "time / roofline": geometric_mean(r["seconds"] / r["roofline"] for r in members),
            "speedup, mean": geometric_mean(r["pytorch"] / r["seconds"] for r in members),
            "speedup, minimum": min(r["pytorch"] / r["seconds"] for r in members),
        }
        for name, members in sorted(groups.items())
    ]


def main() -> None:
    parser = make_parser("benchmarks.depthwise", __doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=50)
    options = parser.parse_args()
    if options.device != "cuda" or not has_kernels(torch.ones(1, device="cuda")):
        parser.error("this benchmark needs a GPU and the CUDA kernels")
    generator, rows = random.Random(options.seed), []
    for _ in range(options.count):
        rows.append(measure_layer(draw_layer(generator)))
        release_cached_memory("cuda")
        results = describe_run("benchmarks.depthwise", "cuda") | {"summary": summarize(rows)}
        save_json(results | {"rows": rows}, options.output_directory / "depthwise-cuda.json")
    print(format_table(summarize(rows)))


if __name__ == "__main__":
    main()
