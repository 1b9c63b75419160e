"""The norms suite: a norm, an optional residual and a PReLU, in training and in inference.

"custom_op" is `fuse` on PyTorch's layers; the other interfaces are timed too. Parameters are
float32, and half data runs under autocast.
"""

import copy
import math
import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import torch_paddle_ops
from torch_paddle_ops import functional
from torch_paddle_ops.nn import NormPReLU

from . import measurement
from .cases import Case, apply_layout, replace_batch_size, sample_feature_map_shape


@dataclass(frozen=True)
class NormCase(Case):
    """`op` is the kind of norm."""

    groups: int = 0
    residual: bool = False

    def make_operands(self, device: str, is_training: bool) -> list[Tensor]:
        make_random_tensor = partial(
            torch.randn, self.x, dtype=getattr(torch, self.dtype), device=device
        )
        return [
            apply_layout(make_random_tensor(), self.layout).requires_grad_(is_training)
            for _ in range(1 + self.residual)
        ]

    def get_min_pass_count(self, is_training: bool) -> int:
        """How often x's bytes must be read or written, if no group stays in on-chip memory."""
        if is_training:
            return 8 + 3 * self.residual
        return (2 if self.op == "batch" else 3) + self.residual


_CHANNELS_LAST = "channels_last"
_WORKLOADS = [
    NormCase("batch", "iresnet stem, nhwc", (128, 64, 112, 112), layout=_CHANNELS_LAST),
    NormCase("batch", "iresnet stem", (128, 64, 112, 112)),
    NormCase("batch", "iresnet 14x14, nhwc", (256, 256, 14, 14), layout=_CHANNELS_LAST),
    NormCase("batch", "iresnet 14x14", (256, 256, 14, 14)),
    NormCase("batch", "cgnet", (16, 131, 128, 256), layout=_CHANNELS_LAST),
    NormCase("batch", "mlp", (65536, 1024)),
    NormCase("instance", "monai 3d", (8, 16, 64, 64, 64)),
    NormCase("instance", "monai 3d, ndhwc", (2, 32, 128, 128, 128), layout=_CHANNELS_LAST),
    NormCase("group", "diffusion", (32, 256, 64, 64), groups=32),
    NormCase("group", "diffusion, nhwc", (32, 320, 64, 64), layout=_CHANNELS_LAST, groups=32),
    NormCase("group", "conv-tasnet", (8, 512, 4001), groups=1),
]


def generate_workloads(device: str, dtypes: list[str]) -> Iterator[Case]:
    """On the CPU the batch is a sixteenth. The tiny cases measure a call's host overhead."""
    for case in _WORKLOADS:
        batch = case.x[0] if device == "cuda" else max(1, case.x[0] // 16)
        yield from (replace(replace_batch_size(case, batch), dtype=dtype) for dtype in dtypes)
    yield NormCase("batch", "tiny", (4, 8, 4, 4))
    yield NormCase("group", "tiny", (4, 8, 4, 4), groups=2)


def generate_sweep(seed: int, count: int, min_numel: int, max_numel: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for index in range(count):
        numel = round(min_numel * (max_numel / min_numel) ** rng.random())
        x = sample_feature_map_shape(rng, numel)
        if rng.random() < 0.2:
            x = max(1, numel // (x[1] * 49)), x[1], 7, 7
        kind = rng.choice(["batch", "batch", "group", "instance"])
        if math.prod(x[2:]) == 1 and (kind == "instance" or x[1] == 1):
            kind = "batch"
        divisors = [
            grad_output
            for grad_output in range(1, min(x[1] // 2, 64) + 1)
            if x[1] % grad_output == 0
        ]
        yield NormCase(
            kind,
            f"#{index}",
            x,
            dtype=rng.choice(["float32", "bfloat16", "bfloat16"]),
            layout=rng.choice(["contiguous", _CHANNELS_LAST]) if len(x) > 2 else "contiguous",
            groups=rng.choice([1, max(divisors, default=1)]) if kind == "group" else 0,
            residual=rng.random() < 0.35,
        )


class Block(nn.Module):
    def __init__(self, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.norm, self.activation = norm, activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.norm(x)
        return self.activation(x if residual is None else x + residual)


def _make_block(case: NormCase, device: str, is_training: bool) -> Block:
    channels = case.x[1]
    if case.op == "group":
        norm = nn.GroupNorm(case.groups, channels)
    else:
        norm = getattr(nn, f"{case.op.title()}Norm{max(1, len(case.x) - 2)}d")(
            channels, affine=True
        )
    return Block(norm, nn.PReLU(channels)).to(device).train(is_training)


def _make_direct_call(case: NormCase, block: Block, namespace: Any) -> Callable[..., Tensor]:
    """The block as one call of torch.ops.paddle_ops, or of the functional form."""
    norm, alpha = block.norm, block.activation.weight
    if case.op == "batch":
        function, state = namespace.batch_norm_prelu, (norm.running_mean, norm.running_var)
        arguments = *state, norm.weight, norm.bias, norm.training, norm.momentum, norm.eps, alpha
    else:
        function = namespace.group_norm_prelu
        arguments = case.groups or case.x[1], norm.weight, norm.bias, norm.eps, alpha
    return lambda x, *residual: function(x, *arguments, *residual)


def _make_liger_block(case: NormCase, block: Block) -> Block:
    from liger_kernel.transformers.group_norm import LigerGroupNorm

    norm = LigerGroupNorm(case.x[1], case.groups or case.x[1], block.norm.eps)
    norm.weight, norm.bias = block.norm.weight, block.norm.bias
    return Block(norm, block.activation)


def _compile_block(block: Block) -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(Block(block.norm, block.activation), dynamic=False)


def _make_variants(
    case: NormCase, block: Block, device: str, baselines: list[str]
) -> dict[str, Any]:
    """All variants share the block's parameters."""
    calls = {"compile": _compile_block(block)} if "compile" in baselines else {}
    parameters = {id(p): p for p in block.parameters()}
    calls = {
        "custom_op": torch_paddle_ops.fuse(copy.deepcopy(block, parameters)),
        "layer": NormPReLU(block.norm, block.activation),
        "functional": _make_direct_call(case, block, functional),
        "op": _make_direct_call(case, block, torch.ops.paddle_ops),
        "eager": block,
        **calls,
    }
    is_liger_supported = device == "cuda" and case.op != "batch" and len(case.x) > 2
    if "liger" in baselines and is_liger_supported and find_spec("liger_kernel"):
        calls["liger"] = _make_liger_block(case, block)
    return calls


def _make_step(
    call: Any, block: Block, operands: list[Tensor], grad_output: Tensor | None
) -> Callable[[], Any]:
    x, grad_inputs = operands[0], [*operands, *block.parameters()]
    autocast = partial(torch.autocast, x.device.type, x.dtype, cache_enabled=False)
    precision = autocast if x.dtype.itemsize == 2 else nullcontext

    def run_step() -> tuple[Tensor, ...]:
        with precision():
            out = call(*operands)
        return (
            (out,)
            if grad_output is None
            else (out.detach(), *torch.autograd.grad(out, grad_inputs, grad_output))
        )

    return run_step


def _make_inputs(
    case: NormCase, device: str, is_training: bool
) -> tuple[list[Tensor], Tensor | None]:
    operands = case.make_operands(device, is_training)
    return operands, torch.randn_like(operands[0]) if is_training else None


def compile_case(case: NormCase, device: str, is_training: bool) -> None:
    block = _make_block(case, device, is_training)
    with torch.set_grad_enabled(is_training):
        _make_step(_compile_block(block), block, *_make_inputs(case, device, is_training))()


def _check_output(
    case: NormCase, block: Block, operands: list[Tensor], variant_steps: dict[str, Any]
) -> None:
    with torch.no_grad():
        expected = copy.deepcopy(block).double()(*(t.double() for t in operands))
    errors = {
        name: (variant_steps[name][0]()[0] - expected).norm()
        for name in ("custom_op", "layer", "op", "eager")
    }
    tolerance = 8 * torch.finfo(operands[0].dtype).eps * expected.norm() + 1e-4
    # fuse leaves some norms to PyTorch, whose error grows with the count.
    if not (
        errors["layer"] <= tolerance >= errors["op"]
        and errors["custom_op"] <= max(tolerance, errors["eager"])
    ):
        raise SystemExit(f"wrong result for {case}: errors {errors}")


def measure_case(
    case: NormCase, device: str, is_training: bool, baselines: list[str]
) -> dict[str, Any]:
    """Like measurement.measure_case. Unless `is_training`, the layers are in evaluation mode."""
    measurement.release_cached_memory(device)
    block = _make_block(case, device, is_training)
    input_sets = [
        _make_inputs(case, device, is_training)
        for _ in range(measurement.get_operand_set_count(case, device))
    ]
    variant_steps = {
        name: [_make_step(call, block, *inputs) for inputs in input_sets]
        for name, call in _make_variants(case, block, device, baselines).items()
    }
    if (
        "float16" in baselines and case.dtype == "bfloat16"
    ):  # cuDNN's batch norm supports no bfloat16
        float16_inputs = (
            _make_inputs(replace(case, dtype="float16"), device, is_training) for _ in input_sets
        )
        variant_steps["float16"] = [_make_step(block, block, *inputs) for inputs in float16_inputs]
    operands = input_sets[0][0]
    with torch.set_grad_enabled(is_training):
        _check_output(case, block, operands, variant_steps)
    return measurement.measure_variants(
        case,
        device,
        is_training,
        variant_steps,
        case.get_min_pass_count(is_training) * operands[0].nbytes,
    )
