"""Seeded property tests. `--cases N` runs N examples of each."""

import contextlib
import importlib
from functools import partial

import pytest
import torch
from hypothesis import given
from torch.utils._pytree import tree_leaves

from tests.support import cases
from tests.support.cases import SEEDS, make_seeded_rng
from tests.support.reference import FLOATS, OpRecorder, assert_kernels_called, ops
from torch_paddle_ops.graph.patterns import load_patterns
from torch_paddle_ops.ops.norm.activations import ActivationKind
from torch_paddle_ops.ops.operands import DTYPE_CODES, get_compute_dtype

CHECKS = [
    cases.check_prelu,
    cases.check_prelu_in_place,
    cases.check_lerp,
    cases.check_pow,
    cases.check_integer_pow,
    cases.check_reduction,
]


@pytest.mark.parametrize("check", CHECKS)
@given(seed=SEEDS)
def test_op_with_random_inputs_matches_float64(check, device, seed):
    check(make_seeded_rng(seed), device)


# The shapes span several row blocks, tiles and threads, and cover every tiling strategy.
@pytest.mark.parametrize(
    "shape",
    [
        [70, 45, 7, 7],
        [3, 5, 40001],
        [9001, 45],
        [1, 3, 100003],
        [700, 3, 91],
        [33, 9001],
        [5, 6, 7, 8, 9, 10],
    ],
    ids=str,
)
@pytest.mark.parametrize("check", CHECKS[:4])
def test_op_with_large_shapes_matches_float64(check, shape, device):
    for seed in range(8):
        check(make_seeded_rng(seed), device, shape)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_inplace_kernel_with_expanded_x_writes_only_its_element(offset, dtype, device):
    """The public ops reject such an x, but the internal ones can be called directly."""
    storage = torch.ones(64, dtype=dtype, device=device)
    x = storage[offset].expand(32)
    y = ops.lerp(x, x + 2, 0.5)  # which also loads the CUDA library
    with assert_kernels_called("lerp_overwrite"):
        ops.lerp_overwrite(x, y, None, 1.0)
    assert storage.tolist() == [2 if index == offset else 1 for index in range(64)]


def draw_argument(rng, schema_type, shape, dtype, device):
    """Draws a mostly valid argument, so that many calls pass their first check."""
    if schema_type.startswith("Optional"):
        return (
            None
            if rng.random() < 0.4
            else draw_argument(rng, schema_type[9:-1], shape, dtype, device)
        )
    if schema_type == "Tensor":
        shape = (
            cases.draw_shape(rng) if rng.random() < 0.1 else cases.draw_broadcast(rng, shape, 0.3)
        )
        other_dtypes = [
            *FLOATS,
            torch.int32,
            torch.int64,
            torch.uint8,
            torch.uint8,
            torch.bool,
            torch.complex64,
        ]
        tensor_device = rng.choice([device] * 20 + ["cpu", "meta"])
        return cases.randomize_layout(
            rng,
            torch.ones(
                shape,
                dtype=rng.choice(other_dtypes) if rng.random() < 0.15 else dtype,
                device=tensor_device,
            ),
        )
    if schema_type == "List[Tensor]":
        count = rng.choice([0, 1, 2, 2, 2, 2])
        return [draw_argument(rng, "Tensor", shape, dtype, device) for _ in range(count)]
    if schema_type == "ScalarType":
        return rng.choice([dtype, dtype, *FLOATS, torch.int64])
    if schema_type == "List[float]":
        return [draw_argument(rng, "float", shape, dtype, device)] * rng.randint(0, 3)
    if schema_type == "List[int]":
        return rng.choice(
            [
                shape,
                [draw_argument(rng, "int", shape, dtype, device) for _ in range(rng.randint(0, 3))],
            ]
        )
    return rng.choice(
        {
            "int": [-1, -1, 0, 0, 1, 1, 2, 3, 3, 4, 7, -2, 64, 2**31, 2**63 - 1, -(2**63)],
            "float": [0.0, 0.5, 2.0, -1e300, float("nan")],
            "number": [2, -1, 0.5, True, 1j, 2**63 - 1],
            "bool": [False, True],
            "MemoryFormat": [torch.contiguous_format, torch.channels_last, torch.channels_last_3d],
            "str": ["all", "channel", "element", "NCHW", "NHWC", "", "batch", "group", "instance"],
        }[schema_type]
    )


importlib.import_module("torch_paddle_ops.backend")  # registers the backend's operators
load_patterns()  # and those that only a pattern calls
# These only call torch.empty and torch.convolution, which allocate any random size.
ALIASES = "paddle_ops::allocate", "paddle_ops::compiled_folding"
OVERLOADS = sorted(
    name
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("paddle_ops::") and name not in ALIASES
)


def make_valid_norm_arguments(rng, shape, dtype, device):
    """Returns arguments by name. Independent random draws would rarely pass a norm's checks."""

    def make_ones(*size, dtype=dtype):
        return torch.ones(size, dtype=dtype, device=device)

    channel_count, dtype_code = shape[1], DTYPE_CODES.get(dtype, 0)
    parameters = "input_bias", "weight", "bias", "alpha"
    vectors = *parameters, "shift", "running_mean", "running_var", "mean", "variance"
    vectors += "mean_coefficients", "variance_coefficients"
    codes = [f"{name}_dtype" for name in parameters]
    full_tensors = "x", "grad_output", "residual", "grad_residual"
    return {
        **{name: cases.randomize_layout(rng, make_ones(*shape)) for name in full_tensors},
        **{name: make_ones(channel_count) for name in vectors},
        **dict.fromkeys(codes, dtype_code),
        **dict.fromkeys(("rectifies", "activates_first"), False),
        "saved": make_ones(6 * channel_count, dtype=get_compute_dtype(dtype)),
        **dict.fromkeys(("batches", "num_batches_tracked"), make_ones(dtype=torch.int64)),
        "activation": rng.randrange(len(ActivationKind)),
        "sample_scale": rng.choice([None, make_ones(shape[0], *[1] * (len(shape) - 1))]),
        "kind": "batch",
        "eps": 0.5,
    }


def make_valid_convolution_arguments(rng, is_depthwise, dtype, device):
    x = cases.randomize_layout(rng, torch.ones(2, 4, 5, 6, dtype=dtype, device=device))
    weight = x.new_ones(4, 1 if is_depthwise else 4, 3, 3)
    return {
        **dict.fromkeys(("x", "grad_output"), x),
        **dict.fromkeys(("stride", "padding", "dilation", "negative_slope"), (1, 1)),
        **dict.fromkeys(("weight_dtype", "bias_dtype"), DTYPE_CODES.get(dtype, 0)),
        **dict.fromkeys(("eps", "activation"), (0, 0)),
        **{"weight": weight, "bias": x.new_ones(4), "output_padding": []},
        **{"vectors": [x.new_ones(4)] * 2, "vector_mask": 0b1100},
    }


def make_valid_ties_arguments(shape, dtype, device):
    """On CUDA, backward accepts only the tie mask that forward wrote for this shape."""
    x, axes = torch.ones(shape, dtype=dtype, device=device), 1 << (len(shape) - 1)
    out, ties = ops.reduce_max_forward_with_ties(x, axes, False)
    return {"grad": out, "x": x, "out": out, "ties": ties, "axes": axes}


def call_with_random_arguments(name, device, seed):
    """Returns whether the call succeeded and ran a native kernel on `device`."""
    rng = make_seeded_rng(seed)
    packet, _, overload = name.removeprefix("paddle_ops::").partition(".")
    op = getattr(getattr(ops, packet), overload or "default")
    shape = [min(n, 9) for n in cases.draw_shape(rng)[:4]]
    dtype = rng.choice([*FLOATS, torch.int32])
    is_norm = "norm" in name and len(shape) >= 2
    valid = make_valid_norm_arguments(rng, shape, dtype, device) if is_norm else {}
    if packet.startswith("sync_norm"):
        make_ones = partial(torch.ones, dtype=dtype, device=device)
        valid = dict.fromkeys(("input_bias", "weight", "running_mean", "running_var"), make_ones(3))
        valid |= {"statistics": make_ones(2, 3), "payloads": make_ones(rng.randrange(4), 7)}
        valid["num_batches_tracked"] = make_ones((), dtype=torch.int64)
    elif is_norm:
        valid["groups"] = 1 if packet == "group_norm_prelu" else 0
        if packet in ("norm_forward", "norm_apply", "opaque_norm"):
            valid["dtype"] = valid["weight_dtype"]
        if packet == "norm_backward_apply":
            valid["training"] = True
    elif "depthwise" in packet or "convolution" in packet:
        valid = make_valid_convolution_arguments(rng, "depthwise" in packet, dtype, device)
    elif "resample" in packet or "max_pool" in packet:
        x = cases.randomize_layout(rng, torch.ones(2, 8, 4, dtype=dtype, device=device))
        # Most of these indices and counts are out of range.
        table = (torch.randn(5, 4, device=device) * 5).to(get_compute_dtype(dtype))
        valid = {"source": x, "tables": [table], "codes": x.byte(), "dtype": DTYPE_CODES.get(dtype)}
    elif "gate" in packet:
        x = cases.randomize_layout(rng, torch.ones(2, 3, 4, dtype=dtype, device=device))
        valid = dict.fromkeys(("x", "grad_output", "residual"), x)
        valid |= dict.fromkeys(("scale", "shift"), x.new_ones(6))
    elif packet == "reduce_ties_backward" and shape and min(shape) > 0 and dtype in FLOATS:
        valid = make_valid_ties_arguments(shape, dtype, device)
    arguments = [
        valid[a.name]
        if a.name in valid and rng.random() < 0.85
        else draw_argument(rng, str(a.real_type), shape, dtype, device)
        for a in op._schema.arguments
    ]
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    has_work = all(x.device.type == device and x.numel() > 0 for x in tensors)
    with contextlib.suppress(RuntimeError, ValueError, TypeError), OpRecorder() as recorder:
        op(*arguments)
        return has_work and recorder.has_called("")
    return False


@pytest.mark.parametrize("name", OVERLOADS)
@given(seed=SEEDS)
def test_op_with_random_arguments_returns_or_raises(name, device, seed):
    call_with_random_arguments(name, device, seed)
    # This call detects an out-of-bounds write or a failed launch.
    x, alpha = (torch.tensor(value, device=device) for value in (-2.0, 0.25))
    with assert_kernels_called("prelu_forward"):
        assert ops.prelu(x, alpha).item() == -0.5


WITHOUT_KERNEL = [
    f"paddle_ops::{name}" for name in ("compiled_reformat", "shuffle_channels_last", "xpu_refuse")
]


@pytest.mark.parametrize("name", [name for name in OVERLOADS if name not in WITHOUT_KERNEL])
def test_op_with_random_arguments_reaches_kernel(name, device):
    """Otherwise the previous test would exercise only the argument checks."""
    device = "cpu" if "xpu" in name else device
    assert any(call_with_random_arguments(name, device, seed) for seed in range(2000))
