"""Calibrates the cost model by which `fuse` chooses a region's memory format.

Times a fused training step of each contiguous network with every region forced into either format.
Then times convolutions and pools alone: a sample of each kind in the cost model, and the networks'
layers. Prints the samples' savings, and WRONG where the cost model chooses the slower format.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_paddle_ops import fuse
from torch_paddle_ops.comparison.timing import measure_interleaved, measure_seconds
from torch_paddle_ops.graph.layout import cost_model
from torch_paddle_ops.graph.layout.convolution_costs import estimate_savings
from torch_paddle_ops.graph.layout.layers import describe_convolution
from torch_paddle_ops.graph.layout.memory_formats import get_memory_format

from ..common.options import make_parser
from ..common.precision import DTYPES, make_autocast
from ..common.results import Row, describe_run, save_json
from ..models.networks import NETWORKS, TUNED

FORMATS = "contiguous", "channels_last"
PASSES = "forward", "backward"
NOISE_TOLERANCE = 1.05  # a choice is wrong if it takes this much longer than the other


class Layer(NamedTuple):
    function: Callable[..., Tensor]
    args: tuple[Any, ...]  # each tensor is replaced by its shape
    kwargs: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        arguments = [list(arg) if isinstance(arg, torch.Size) else arg for arg in self.args]
        return f"{self.function.__name__}({', '.join(map(str, arguments))})"


def make_sample(
    in_channels: int,
    out_channels: int,
    size: int,
    groups: int = 1,
    dilation: int = 1,
    rank: int = 2,
) -> Layer:
    """A convolution that keeps the spatial size, of about 10^8 elements."""
    side = 56 if rank == 2 else 32
    x = torch.Size(
        [round(1.2e8 / max(in_channels, out_channels) / side**rank), in_channels, *[side] * rank]
    )
    weight = torch.Size([out_channels, in_channels // groups, *[size] * rank])
    options = None, 1, dilation * (size // 2), dilation, groups
    return Layer(getattr(torch, f"conv{rank}d"), (x, weight, *options), ())


SAMPLES = [
    *(make_sample(64, n, size) for n in (64, 19, 3) for size in (1, 3)),
    *(make_sample(n, n, 3) for n in (18, 45)),
    *(make_sample(64, 64, size, 64) for size in (3, 5, 7, 9)),
    *(make_sample(64, 64, 3, groups, dilation=2) for groups in (1, 16, 64)),
    *(make_sample(128, 128, 3, groups) for groups in (2, 32, 64)),
    *(make_sample(n, n, size, 4) for n, size in ((96, 3), (120, 1), (128, 1))),
    *(make_sample(32, 32, 3, groups, rank=3) for groups in (1, 2, 32)),
]


def _describe_argument(arg: Any) -> Any:
    """Only a tensor becomes a torch.Size."""
    if isinstance(arg, Tensor):
        return arg.shape
    return tuple(arg) if isinstance(arg, list | tuple) else arg


class LayerRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Layer] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kinds, kwargs = ("conv", "pool", "interpolate"), kwargs or {}
        if any(kind in function.__name__ for kind in kinds) and args[0].dim() >= 4:
            options = tuple((key, _describe_argument(value)) for key, value in kwargs.items())
            self.layers.append(Layer(function, tuple(map(_describe_argument, args)), options))
        return function(*args, **kwargs)


def record_layers(name: str, shape: tuple[int, ...]) -> list[Layer]:
    model = NETWORKS[name].build().to("meta").eval()
    with LayerRecorder() as recorder, torch.no_grad():
        model(torch.empty(shape, device="meta"))
    return recorder.layers


def measure_steps(
    steps: dict[str, Callable[[], Any]], device: str, repeats: int
) -> dict[str, float]:
    """Three rounds, each with enough consecutive calls for the host to run ahead of a GPU."""

    def measure_mean(step: Callable[[], Any]) -> float:
        def run_steps() -> None:
            for _ in range(repeats):
                step()

        return measure_seconds(run_steps, [torch.device(device)]) / repeats

    return measure_interleaved(
        {key: partial(measure_mean, step) for key, step in steps.items()}, 0, min_round_count=3
    )


def run_training_step(model: nn.Module, x: Tensor, dtype: str) -> None:
    model.zero_grad()
    with make_autocast(x.device.type, dtype):
        out = model(x)
    out.backward(out.detach())


def measure_network(name: str, shape: tuple[int, ...], dtype: str, device: str) -> Row:
    torch.manual_seed(0)
    model, x = NETWORKS[name].build().to(device), torch.rand(shape, device=device)
    rule, steps, regions = cost_model.choose_format, {}, []

    def force_format(choice: str, region: cost_model.Region) -> str:
        if choice == FORMATS[0]:
            layers = [str(each) for each in region.convolutions]
            regions.append({"convolutions": layers, "rule": rule(region) if x.is_cuda else None})
        return choice

    for choice in FORMATS:
        steps[choice] = partial(
            run_training_step, fuse(copy.deepcopy(model), cuda_graphs=False), x, dtype
        )
        forced = {
            "supports_channels_last": lambda *_: True,
            "choose_format": partial(force_format, choice),
        }
        with mock.patch.multiple(cost_model, **forced):
            steps[choice]()
    largest_region = max(regions, key=lambda region: len(region["convolutions"]), default={})
    seconds = measure_steps(steps, device, repeats=2)
    return {
        "seconds": seconds,
        "rule": largest_region.get("rule") or FORMATS[0],
        "regions": regions,
    }


def _get_savings(layer: Layer, args: list[Any], out: Tensor, seconds: dict[str, float]) -> Row:
    """What channels-last saved for each element, and the cost model's estimate, in picoseconds."""
    saved = 1e12 * (seconds[FORMATS[0]] - seconds[FORMATS[1]]) / (args[0].numel() + out.numel())
    if "conv" not in layer.function.__name__ or not out.is_cuda:
        return {"gain": saved, "expected": 0}
    convolution = describe_convolution(layer.function, args, dict(layer.kwargs), out)
    return {"gain": saved, "expected": estimate_savings(convolution)}


def measure_layer(layer: Layer, dtype: str, device: str) -> Row:
    steps: dict[str, Callable[[], Any]] = {}
    for choice in FORMATS:
        tensors = {}
        for index, shape in enumerate(layer.args):
            if isinstance(shape, torch.Size):
                layout = get_memory_format(choice if len(shape) > 1 else FORMATS[0], len(shape))
                options = {"dtype": getattr(torch, dtype), "device": device}
                tensor = torch.empty(shape, memory_format=layout, **options)
                tensors[index] = tensor.normal_().requires_grad_()
        args = [tensors.get(index, arg) for index, arg in enumerate(layer.args)]
        steps[f"{choice} forward"] = forward = partial(layer.function, *args, **dict(layer.kwargs))
        out = forward()
        grad_inputs, grad_output = list(tensors.values()), torch.randn_like(out)
        steps[f"{choice} backward"] = partial(
            torch.autograd.grad, out, grad_inputs, grad_output, retain_graph=True
        )
        steps[f"{choice} backward"]()
    passes = measure_steps(steps, device, repeats=3)
    seconds = {choice: sum(passes[f"{choice} {name}"] for name in PASSES) for choice in FORMATS}
    return {"seconds": seconds, "passes": passes, **_get_savings(layer, args, out, seconds)}


def generate_jobs(options: argparse.Namespace) -> Iterator[tuple[Row, Callable[[], Row]]]:
    """In order of priority, since the time limit may end the run."""
    device, dtype, shapes = options.device, options.dtype, {}
    for name in options.networks:
        batch, *sizes = NETWORKS[name].gpu_input if device == "cuda" else NETWORKS[name].cpu_input
        shapes[name] = options.batch or batch, *sizes
    for name, shape in shapes.items():
        yield {"name": name, "dtype": dtype}, partial(measure_network, name, shape, dtype, device)
    layer_networks: dict[Layer, list[str]] = {layer: [] for layer in SAMPLES if device == "cuda"}
    for name, shape in shapes.items():
        with suppress(ImportError):  # already reported by the network's job
            for layer in record_layers(name, shape):
                layer_networks.setdefault(layer, []).append(name)
    for layer, names in layer_networks.items():
        row = {"name": str(layer), "options": str(layer.kwargs), "dtype": dtype, "calls": names}
        yield row, partial(measure_layer, layer, dtype, device)


def format_result(row: Row) -> str | None:
    seconds = row["seconds"]
    if "regions" in row:
        choice, rule = row["rule"], f"the rule chooses {row['rule']}"
    else:
        choice = row["expected"] and FORMATS[row["expected"] > 0]
        rule = (
            f"a gain of {row['gain']:.0f} ps an element, where the rule expects {row['expected']}"
        )
    times = ", ".join(f"{name} {seconds[name] * 1e3:.2f} ms" for name in FORMATS)
    line = f"{row['name']}, {row['dtype']}: {times}; {rule}"
    if choice and seconds[choice] > NOISE_TOLERANCE * min(seconds.values()):
        return f"WRONG {line}"
    return None if row.get("calls") else line


def main() -> None:
    parser = make_parser("benchmarks.tuning.layouts", __doc__)
    distinct = {network.build: name for name, network in reversed(TUNED.items())}
    default_networks = [
        name for name in reversed(distinct.values()) if len(TUNED[name].gpu_input) >= 4
    ]
    parser.add_argument("networks", nargs="*", default=default_networks, help=", ".join(NETWORKS))
    parser.add_argument("--batch", type=int)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--time-limit", type=float, default=105, help="in seconds")
    options = parser.parse_args()
    deadline, rows = time.monotonic() + options.time_limit, []
    conditions = options.device, options.dtype, options.batch and f"batch{options.batch}"
    path = options.output_directory / f"layouts-{'-'.join(filter(None, conditions))}.json"
    for row, measure_job in generate_jobs(options):
        if time.monotonic() > deadline:
            print(f"The time limit ends the run before {row['name']}, {row['dtype']}.")
            break
        try:
            rows.append(row | measure_job())
        except (ImportError, RuntimeError) as error:  # the other results remain valid
            print(f"{row['name']} is skipped: {error!r:.300}")
            continue
        save_json(describe_run("benchmarks.tuning.layouts", options.device) | {"rows": rows}, path)
        if line := format_result(rows[-1]):
            print(line, flush=True)
    print(f"{len(rows)} results are in {path}.")


if __name__ == "__main__":
    main()
