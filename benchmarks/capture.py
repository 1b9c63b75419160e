"""Measures a fused model's first call for several layer counts."""

import argparse
import time

import torch
from torch import Tensor, nn

from torch_paddle_ops import fuse

from .common.options import add_output_option
from .common.results import describe_run, format_table, save_json


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear, self.activation = nn.Linear(8, 8), nn.PReLU(8)
        self.settings = argparse.Namespace(residual=True)

    def forward(self, x: Tensor) -> Tensor:
        out = self.activation(self.linear(x))
        return out + x if self.settings.residual else out


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.capture", description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[30, 300, 1000, 3000])
    add_output_option(parser)
    options = parser.parse_args()
    x = torch.randn(2, 8)
    fuse(Block())(x)  # initializes TorchDynamo
    rows = []
    for layers in options.layers:
        model = nn.Sequential(*(Block() for _ in range(layers // 2)))
        start = time.process_time()
        fuse(model)
        fused_time = time.process_time()
        model(x)
        first_call_seconds = time.process_time() - fused_time
        fused_count = sum(bool(outcome.layers) for outcome in model.fusion_report)
        rows.append(
            {
                "layers": layers,
                "fuse, s": fused_time - start,
                "first call, s": first_call_seconds,
                "ms a layer": first_call_seconds / layers * 1e3,
                "fused chains": fused_count,
            }
        )
    results = describe_run("benchmarks.capture", "cpu") | {"summary": rows}
    save_json(results, options.output_directory / "capture-cpu.json")
    print(format_table(rows))


if __name__ == "__main__":
    main()
