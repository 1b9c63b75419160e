"""Cases: shapes from real models, a seeded sweep, every row length, and tiny inputs."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

Shape = tuple[int, ...]
REDUCTIONS = ("sum", "mean", "max", "min")
NORMS = ("batch", "instance", "group")
INTERFACES = ("op", "functional", "layer")


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    x: Shape
    parameter: Shape | float | None = None  # prelu's slope, lerp's weight or pow's exponent
    dtype: str = "float32"
    parameter_dtype: str | None = None
    layout: str = "contiguous"  # or channels_last, transposed, sliced, misaligned
    has_mismatched_grad_layout: bool = False  # grad_output's layout differs from the output's
    is_frozen: bool = False
    interface: str = "op"

    @property
    def numel(self) -> int:
        return math.prod(self.x)

    @property
    def is_dense(self) -> bool:
        return (
            self.layout in ("contiguous", "channels_last", "transposed")
            and not self.has_mismatched_grad_layout
        )

    def make_operands(self, device: str, is_training: bool) -> list[Tensor]:
        def make_random_tensor(shape: Shape, dtype: str) -> Tensor:
            values = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            if not values.is_floating_point():
                return values.random_(0, 6)
            return values.uniform_(0.1, 3.1) if self.op == "pow" else values.normal_()

        count = 2 if self.op == "lerp" else 1
        tensors = [
            apply_layout(make_random_tensor(self.x, self.dtype), self.layout).requires_grad_(
                is_training
            )
            for _ in range(count)
        ]
        if isinstance(self.parameter, tuple):
            parameter = make_random_tensor(self.parameter, self.parameter_dtype or self.dtype)
            parameter = parameter.uniform_() if self.op == "lerp" else parameter
            parameter = (
                apply_layout(parameter, self.layout) if self.parameter == self.x else parameter
            )
            tensors.append(parameter.requires_grad_(is_training and not self.is_frozen))
        return tensors

    def make_grad_output(self, out: Tensor) -> Tensor:
        grad_output = torch.randn_like(out)
        if not self.has_mismatched_grad_layout:
            return grad_output
        return (
            apply_layout(grad_output, "channels_last")
            if grad_output.is_contiguous()
            else grad_output.contiguous()
        )


def apply_layout(values: Tensor, layout: str) -> Tensor:
    if layout == "channels_last":
        return values.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "transposed":
        return values.mT.contiguous().mT
    if layout == "sliced":  # the first of two chunks along axis 1
        return torch.cat([values, values], 1).chunk(2, 1)[0].detach()
    if layout == "misaligned":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values).detach()
    return values


_WORKLOADS = [
    Case("prelu", "iresnet stem", (128, 64, 112, 112), (64,)),
    Case("prelu", "iresnet stem, nhwc", (128, 64, 112, 112), (64,), layout="channels_last"),
    Case("prelu", "iresnet 14x14", (512, 256, 14, 14), (256,)),
    Case("prelu", "iresnet 7x7", (1024, 512, 7, 7), (512,)),
    Case("prelu", "conv-tasnet", (16, 512, 3999), (1,)),
    Case("prelu", "mlp", (131072, 200), (200,)),
    Case("prelu", "per-element", (256, 32, 56, 56), (32, 56, 56)),
    Case("lerp", "ema, one weight", (8192, 4096), ()),
    Case("lerp", "gate, full weight", (8192, 4096), (8192, 4096)),
    Case("lerp", "token shift", (16, 1024, 2048), (2048,)),
    Case("lerp", "mask blend", (32, 3, 512, 512), (32, 1, 512, 512)),
    Case("pow", "gem pooling", (256, 2048, 7, 7), (1,)),
    Case("pow", "gamma per channel", (32, 3, 512, 512), (3, 1, 1)),
    Case("pow", "same shape", (8192, 4096), (8192, 4096)),
    Case("sum", "xyz, t=3", (16777216, 3)),
    Case("sum", "experts, t=8", (8388608, 8)),
    Case("sum", "head, t=128", (524288, 128)),
    Case("sum", "limit, t=832", (65536, 832)),
    Case("mean", "pool 7x7, t=49", (1048576, 49)),
    Case("mean", "pool 14x14, t=196", (262144, 196)),
    Case("max", "neighbours, t=20", (2097152, 20)),
    Case("max", "quant group, t=32", (2097152, 32)),
    Case("min", "anchors, t=9", (4194304, 9)),
]


def replace_batch_size(case: Case, batch: int) -> Case:
    parameter = case.parameter
    if isinstance(parameter, tuple) and len(parameter) == len(case.x) and parameter[0] == case.x[0]:
        parameter = (batch, *parameter[1:])
    return replace(case, x=(batch, *case.x[1:]), parameter=parameter)


def generate_workloads(device: str, dtypes: list[str]) -> Iterator[Case]:
    """On the CPU the batch is a sixteenth."""
    for case in _WORKLOADS:
        for dtype in dtypes:
            yield replace(
                case if device == "cuda" else replace_batch_size(case, case.x[0] // 16), dtype=dtype
            )


def generate_row_lengths(device: str, dtypes: list[str], op: str, step: int) -> Iterator[Case]:
    elements = 2**26 if device == "cuda" else 2**22
    for length in sorted({*range(1, 833, step), 832}):
        for dtype in dtypes:
            yield Case(op, f"t={length}", (elements // length, length), dtype=dtype)


def generate_tiny_cases() -> Iterator[Case]:
    shape = (4, 8, 4, 4)
    for interface in INTERFACES:
        for op, parameter in (
            ("prelu", (8,)),
            ("lerp", ()),
            ("pow", ()),
            ("sum", None),
            ("max", None),
        ):
            yield Case(op, "tiny", shape, parameter, interface=interface)


def generate_scaling_cases(device: str) -> Iterator[Case]:
    """Each op at three sizes a factor of ten apart."""
    for base in _WORKLOADS[2], _WORKLOADS[9], _WORKLOADS[11], _WORKLOADS[20]:
        sample = base.numel // base.x[0]
        for factor in 1, 10, 100:
            batch = max(1, (10**7 if device == "cuda" else 2 * 10**6) // sample) * factor
            yield replace(
                replace_batch_size(base, batch), name=f"{base.name} x{factor}", dtype="bfloat16"
            )


def sample_feature_map_shape(rng: random.Random, numel: int) -> Shape:
    channels = rng.choice([1, 3, 28, 45, 64, 90, 127, 256, 1000, 4096, rng.randint(2, 4096)])
    channels = min(channels, max(1, numel // 8))
    channel_numel, spatial = numel // channels, rng.choice([0, 1, 2, 2, 2, 3])
    if spatial == 0:
        return channel_numel, channels
    batch = 1 if rng.random() < 0.25 else max(1, round(channel_numel ** rng.uniform(0.1, 0.6)))
    side = max(1, round((channel_numel / batch) ** (1 / spatial)))
    return batch, channels, *(max(1, side + rng.randint(-1, 1)) for _ in range(spatial))


def generate_sweep(seed: int, count: int, min_numel: int, max_numel: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for index in range(count):
        ops = ["prelu"] * 3 + ["lerp"] * 2 + ["pow"] * 2 + [*REDUCTIONS[:3], rng.choice(REDUCTIONS)]
        op = rng.choice(ops)
        numel = round(min_numel * (max_numel / min_numel) ** rng.random())
        dtype = rng.choice(["float32", "float32", "bfloat16", "bfloat16", "float16", "float64"])
        if op in ("pow", "sum", "max", "min") and rng.random() < 0.12:
            dtype = rng.choice(["int32", "int64"])
        layout = rng.choice(["contiguous"] * 6 + ["sliced", "misaligned"])
        if op in REDUCTIONS:
            length = round(832 ** rng.random())
            rows, interface = (max(1, numel // length), length), rng.choice(INTERFACES)
            yield Case(op, f"#{index}", rows, dtype=dtype, layout=layout, interface=interface)
            continue
        x = sample_feature_map_shape(rng, numel)
        ones = (1,) * (len(x) - 2)
        if layout == "contiguous" and len(x) > 2:
            layout = rng.choice(["contiguous"] * 3 + ["channels_last"] * 2 + ["transposed"])
        patterns: list[Shape | float] = [
            (),
            (x[1], *ones),
            x[-1:],
            (x[0], 1, *ones),
            (x[0], 1, *x[2:]),
            x,
        ]
        parameter = rng.choice(
            {
                "prelu": [(1,), (x[1],), (x[1],), (x[1],), x[1:]],
                "lerp": [*patterns, 0.3],
                "pow": [*patterns, 2, 3] if "int" in dtype else [*patterns, 2, 0.5, 2.2],
            }[op]
        )
        yield Case(
            op,
            f"#{index}",
            x,
            parameter,
            dtype,
            "float32" if dtype.endswith("16") and parameter != x and rng.random() < 0.4 else None,
            layout,
            has_mismatched_grad_layout=len(x) > 2 and rng.random() < 0.12,
            is_frozen=rng.random() < 0.15,
            interface=rng.choice(INTERFACES),
        )
