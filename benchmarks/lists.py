"""Times an EMA's update of a model's weights: lerp_ of lists against torch._foreach_lerp_."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from torch_paddle_ops import functional as F
from torch_paddle_ops.comparison.timing import measure_interleaved, measure_median, measure_seconds

from .common.options import make_parser
from .common.results import describe_run, format_table, save_json
from .models import networks

WEIGHT = 0.001
MODELS: dict[str, Callable[[], nn.Module]] = {
    "mobilefacenet": networks.make_mobilefacenet,
    "iresnet": networks.make_iresnet34,
    "transformer": lambda: nn.Sequential(
        *(nn.TransformerEncoderLayer(1024, 16, 4096) for _ in range(24))
    ),
}


def make_variants(
    averages: list[torch.Tensor], weights: list[torch.Tensor]
) -> dict[str, Callable[[], object]]:
    def run_foreach() -> None:
        cast_weights = (
            weights if weights[0].dtype == torch.float32 else [w.float() for w in weights]
        )
        torch._foreach_lerp_(averages, cast_weights, WEIGHT)

    byte_count = sum(2 * a.nbytes + w.nbytes for a, w in zip(averages, weights, strict=True))
    source, target = torch.rand(2, byte_count // 512 * 64, device=averages[0].device)
    return {
        "custom_op": partial(F.lerp_, averages, weights, WEIGHT),
        "foreach": run_foreach,
        "roofline": partial(torch.neg, source, out=target),
    }


@torch.no_grad()
def main() -> None:
    options = make_parser("benchmarks.lists", __doc__).parse_args()
    device, rows = torch.device(options.device), []
    seconds = 0.3 if device.type == "cuda" else 1.5
    for name, build in MODELS.items():
        with torch.device("meta"):
            shapes = [parameter.shape for parameter in build().parameters()]
        averages = [torch.rand(shape, device=device) for shape in shapes]
        for dtype in torch.float32, torch.bfloat16:
            weights = [torch.rand_like(average, dtype=dtype) for average in averages]
            samplers = {
                variant: partial(measure_median, partial(measure_seconds, call, [device]), seconds)
                for variant, call in make_variants(averages, weights).items()
            }
            times = measure_interleaved(samplers, seconds, min_round_count=3)
            rows.append(
                {
                    "model": name,
                    "tensors": len(shapes),
                    "million elements": round(sum(map(torch.numel, averages)) / 1e6),
                    "weights": str(dtype).removeprefix("torch."),
                    "time, ms": times["custom_op"] * 1e3,
                    "speedup over foreach": times["foreach"] / times["custom_op"],
                    "time / roofline": times["custom_op"] / times["roofline"],
                }
            )
    run = describe_run("benchmarks.lists", device.type)
    save_json(run | {"summary": rows}, options.output_directory / f"lists-{device.type}.json")
    print(f"{run['machine']}. Each call is timed from an idle device.\n\n{format_table(rows)}")


if __name__ == "__main__":
    main()
