"""Calibrates the cost model by which `fuse` folds a convolution.

Times a training step of each sample layer on a GPU, in bfloat16: in both memory formats, and with
each plausible folding. Prints WRONG where the cost model's choice is slower than no folding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_paddle_ops.graph.layout.convolution_costs import choose_implementation, estimate_time
from torch_paddle_ops.graph.layout.implementations import list_implementations
from torch_paddle_ops.graph.layout.layers import Convolution, describe_convolution
from torch_paddle_ops.ops.convolution import folding
from torch_paddle_ops.ops.convolution.options import Options
from torch_paddle_ops.ops.fast_path import has_kernels
from torch_paddle_ops.ops.reformat import copy_to_channels_last

from ..common.options import make_parser
from ..common.results import describe_run, save_json
from ..ops.measurement import measure_device_seconds, release_cached_memory

NOISE_TOLERANCE = 1.05
MAX_ESTIMATE_RATIO = 2.5  # to the best estimate, for a folding to be timed


class Sample(NamedTuple):
    input_shape: tuple[int, ...]
    out_channels: int
    kernel_size: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    is_transposed: bool = False


def _list_samples() -> list[Sample]:
    volume, image, transposed = (64, 64, 64), (128, 128), {"is_transposed": True}
    samples = [Sample((8, 2, 128, 128, 128), 2, 3), Sample((8, 1, 128, 128, 128), 16, 3, 2)]
    for inputs, outputs in (1, 16), (1, 32), (4, 16), (8, 8), (16, 16), (32, 32), (32, 16), (32, 2):
        samples += (Sample((4, inputs, *volume), outputs, size) for size in (1, 3, 5))
    for inputs, outputs in (16, 32), (32, 2), (64, 16), (64, 32):
        samples += (
            Sample((4, inputs, *volume), outputs, 3, 2),
            Sample((4, inputs, *volume), 32, 2, 2),
        )
        samples += (Sample((8, inputs, 32, 32, 32), outputs, k, 2, **transposed) for k in (2, 3))
    channel_pairs = (3, 64), (64, 3), (1, 56), (4, 4), (12, 12), (16, 16), (19, 19), (24, 24)
    for inputs, outputs in *channel_pairs, (32, 32), (56, 12), (35, 64), (58, 58), (64, 48):
        samples += (Sample((64, inputs, *image), outputs, size) for size in (1, 3))
        samples.append(Sample((64, inputs, 127, 127), outputs, 3))
    for inputs, outputs in (3, 16), (3, 32), (3, 64), (16, 32), (35, 64), (131, 128):
        samples.append(Sample((1024 // (inputs + 13), inputs, 256, 256), outputs, 3, 2))
    samples += Sample((256, 3, 224, 224), 64, 7, 2), Sample((64, 3, 299, 299), 64, 7, 2)
    samples += Sample((32, 64, *image), 3, 9), Sample((32, 3, *image), 64, 9)
    samples += (Sample((64, 16, *image), 16, 3, dilation=dilation) for dilation in (2, 8))
    for inputs, outputs, size, stride in (56, 1, 9, 4), (32, 16, 3, 2), (16, 19, 2, 2):
        samples.append(Sample((32, inputs, *image), outputs, size, stride, **transposed))
    for inputs, outputs, groups in (256, 64, 4), (240, 60, 3), (960, 960, 8), (32, 16, 4):
        samples.append(Sample((32768 // inputs, inputs, 28, 28), outputs, 1, groups=groups))
    for inputs, outputs, size in (1, 16, 15), (32, 1, 7), (8, 8, 11), (16, 16, 3), (32, 32, 7):
        samples.append(Sample((32, inputs, 32000), outputs, size))
    samples += Sample((32, 1, 32000), 512, 16, 8), Sample((32, 16, 32000), 16, 7, dilation=3)
    return [*samples, Sample((16, 512, 4001), 1, 16, 8, **transposed)]


SAMPLES = _list_samples()


def make_steps(sample: Sample, device: str) -> tuple[Convolution, dict[Any, Callable[[], Any]]]:
    """Returns a step for "contiguous" and for each Folding."""
    (_, inputs, *sizes), outputs, size, stride, dilation, groups, is_transposed = sample
    rank, padding = len(sizes), dilation * (size // 2 if size % 2 else (size - stride) // 2)
    extra = [(stride - 1) * (size % 2)] * rank * is_transposed
    options = Options([stride] * rank, [padding] * rank, [dilation] * rank, extra)
    channels = (inputs, outputs // groups) if is_transposed else (outputs, inputs // groups)
    weight = torch.randn(*channels, *[size] * rank, device=device, requires_grad=True)
    x = torch.randn(sample.input_shape, dtype=torch.bfloat16, device=device)
    x.requires_grad_(inputs > 3 or inputs == outputs)  # a network's first layer needs none
    grad_output = x.new_empty(len(x), outputs, *options.get_output_sizes(x, weight)).normal_()
    function = getattr(torch, f"conv{'_transpose' * is_transposed}{rank}d")
    keywords = {key: value for key, value in options._asdict().items() if value} | {
        "groups": groups
    }
    layer = describe_convolution(function, (x, weight), keywords, grad_output)

    def run_step(choice: Any, data: Tensor, grad_output: Tensor) -> Any:
        leaves = weight.detach().requires_grad_(), data.detach().requires_grad_(x.requires_grad)
        if choice == "contiguous":
            out = function(leaves[1], leaves[0].to(x.dtype), **keywords)
        else:
            out = folding.convolve(leaves[1], leaves[0], None, *options, groups, *choice)
        return torch.autograd.grad(out, leaves[: 1 + x.requires_grad], grad_output)

    estimates = {each: estimate_time(layer, each) for each in list_implementations(layer)}
    limit = MAX_ESTIMATE_RATIO * min(estimates.values())
    choices = [
        each for each, time in estimates.items() if time < limit or each == folding.Folding()
    ]
    channels_last = [copy_to_channels_last(each.detach(), x.dtype) for each in (x, grad_output)]
    steps = {choice: partial(run_step, choice, *channels_last) for choice in sorted(choices)}
    return layer, {"contiguous": partial(run_step, "contiguous", x, grad_output), **steps}


def main() -> None:
    parser = make_parser("benchmarks.tuning.convolutions", __doc__)
    options, rows = parser.parse_args(), []
    if options.device != "cuda" or not has_kernels(torch.ones(1, device="cuda")):
        parser.error("this benchmark needs a GPU and the CUDA kernels")
    for sample in SAMPLES:
        layer, steps = make_steps(sample, "cuda")
        times = {choice: measure_device_seconds([step]) * 1e6 for choice, step in steps.items()}
        chosen = choose_implementation(layer, False).implementation or folding.Folding()
        unfolded = times[folding.Folding()]
        print(
            f"{'WRONG ' * (times[chosen] > NOISE_TOLERANCE * unfolded)}{sample}: "
            f"{times[chosen]:.0f} µs as chosen, {unfolded:.0f} unfolded, "
            f"{min(times.values()):.0f} at best"
        )
        rows.append(sample._asdict() | {"microseconds": [*times.items()]})
        results = describe_run("benchmarks.tuning.convolutions", "cuda") | {"rows": rows}
        save_json(results, options.output_directory / "convolutions-cuda.json")
        release_cached_memory("cuda")


if __name__ == "__main__":
    main()
