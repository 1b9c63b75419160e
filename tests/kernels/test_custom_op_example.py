"""An op and a pass written using only docs/kernels.md, in a separate library."""

import subprocess
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from kernel_build import host
from kernel_build.libraries import Library, build_libraries
from tests.support.reference import assert_gradient, assert_kernels_called, assert_rounded
from torch_paddle_ops._libraries import INSTRUCTION_SET
from torch_paddle_ops.ops.kernels import define_kernel_op

SOURCE = host.ROOT / "tests/kernels/native/custom_op_example.cpp"
LAYOUTS = {
    "7x7 planes": ((70, 37, 7, 7), torch.contiguous_format),
    "45 channels last": ((9, 45, 28, 28), torch.channels_last),
    "long planes": ((2, 3, 211, 199), torch.contiguous_format),
    "one sample, many rows": ((1, 5000, 3, 11), torch.contiguous_format),
}
# The axes along which a parameter varies.
CHANNEL, SHARED, PLANE, PIXEL = (1,), (), (0, 1), (2, 3)


@cache
def load_library(target, prebuilt):
    library = Library(target, [SOURCE], host.ROOT / f"build/custom_op_example_{target}.so")
    if not prebuilt:
        build_libraries([library])
    torch.ops.load_library(str(library.path))


@pytest.fixture(scope="session")
def schemas():
    """Not defined at import, because other tests list the package's operators during collection."""
    inputs = "Tensor x, Tensor threshold, Tensor left_slope, Tensor right_slope"
    gradients = "(Tensor?, Tensor?, Tensor?, Tensor?)"
    return SimpleNamespace(
        forward=define_kernel_op(f"hinge_forward({inputs}) -> Tensor"),
        backward=define_kernel_op(
            f"hinge_backward(Tensor grad_output, {inputs}, int output_mask) -> {gradients}"
        ),
        scaled_range=define_kernel_op(
            "scaled_range(Tensor x, Tensor scale, Tensor prototype) -> Tensor?"
        ),
    )


@pytest.fixture
def custom_op_example(schemas, device, request):
    target = "cuda" if device == "cuda" else INSTRUCTION_SET
    load_library(target, request.config.getoption("--prebuilt"))
    return schemas


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float64], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=LAYOUTS)
def x(request, dtype, device):
    shape, memory_format = LAYOUTS[request.param]
    return torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=memory_format)


def make_parameter(x, axes):
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    return torch.randn(shape[min(axes, default=x.ndim) :], dtype=x.dtype, device=x.device)


def compute_hinge_reference(grad_output, x, threshold, left_slope, right_slope):
    """Returns the output, followed by the terms of parameter_axes input's gradient."""
    offset = x - threshold
    slope = torch.where(offset > 0, right_slope, left_slope)
    derivatives = slope, -slope, offset.clamp(max=0), offset.clamp(min=0)
    return offset * slope, *(grad_output * derivative for derivative in derivatives)


def check_hinge(custom_op_example, x, axes, output_masks):
    grad_output, inputs = (
        torch.randn_like(x),
        [x, *(make_parameter(x, parameter_axes) for parameter_axes in axes)],
    )
    value, *terms = compute_hinge_reference(
        grad_output.double(), *(tensor.double() for tensor in inputs)
    )
    with assert_kernels_called("hinge_forward"):
        out = custom_op_example.forward(*inputs)
    assert (out.dtype, out.stride()) == (x.dtype, x.stride())
    assert_rounded(out, value)
    for output_mask in output_masks:
        gradients = custom_op_example.backward(grad_output, *inputs, output_mask)
        for k, (gradient, *reference) in enumerate(zip(gradients, inputs, terms, strict=True)):
            if output_mask >> k & 1:
                assert_gradient(gradient, *reference)
            else:
                assert gradient is None


@pytest.mark.parametrize(
    "axes",
    [(SHARED, SHARED, SHARED), (CHANNEL, SHARED, PLANE), (PIXEL, CHANNEL, SHARED)],
    ids=["shared", "nested", "crossed"],
)
def test_hinge_with_three_broadcast_inputs_matches_reference(custom_op_example, x, axes):
    check_hinge(custom_op_example, x, axes, [0b1111, 0b1010, 0b0100])


def test_hinge_backward_returns_only_requested_gradients(custom_op_example, x):
    check_hinge(custom_op_example, x, [CHANNEL] * 3, range(16))


@pytest.mark.parametrize(
    ("scale_axes", "output_axes"),
    [(CHANNEL, CHANNEL), (SHARED, SHARED), (SHARED, CHANNEL), (CHANNEL, PLANE), (PIXEL, PIXEL)],
    ids=["channel", "shared", "shared scale", "plane", "pixel"],
)
def test_custom_accumulator_matches_reference(custom_op_example, x, scale_axes, output_axes):
    # All terms of a value have one sign, so a zero from an unused lane or partial state would fail.
    x = x.abs() + 1
    scale, prototype = make_parameter(x, scale_axes), make_parameter(x, output_axes)
    terms, reduced_axes = (
        x.double() * scale.double(),
        [a for a in range(x.ndim) if a not in output_axes],
    )
    expected, size = (
        terms.amax(reduced_axes) - terms.amin(reduced_axes),
        terms.abs().amax(reduced_axes),
    )
    actual = custom_op_example.scaled_range(x, scale, prototype)
    assert actual.dtype == prototype.dtype
    assert_rounded(actual, expected.reshape(prototype.shape), size.reshape(prototype.shape))


def test_custom_accumulator_rejects_output_reduced_along_broadcast_axis(custom_op_example, device):
    x = torch.randn(4, 5, 7, 7, device=device)
    with pytest.raises(RuntimeError, match="only a sum can be reduced along these axes"):
        custom_op_example.scaled_range(x, make_parameter(x, CHANNEL), make_parameter(x, SHARED))


def repeat_joined(text, count):
    return ", ".join([text] * count)


def make_pass_source(per_element, broadcast, sums):
    """Includes a binding, because the loops check most limits only when they are instantiated."""
    inputs = ", ".join(["PerElement"] * per_element + ["BroadcastInput"] * broadcast)
    outputs = repeat_joined("Reduced<SumAccumulator>", sums)
    return f"""
    struct Wide : Pass<Operands<{inputs}>, Operands<{outputs}>> {{
      template <class A, class V, class... Rest>
      LANE_FN Values<V, {sums}> apply(A, V x, Rest...) const {{ return {{x}}; }}
    }};
    auto wide(Tensor x) {{
      const Argument inputs[] = {{{repeat_joined("x", per_element + broadcast)}}};
      const MapCall call(inputs, get_dtype(x), false);
      return run_pass(call, Wide{{}}, {{{repeat_joined("Output::like(inputs[0], true)", sums)}}});
    }}"""


def make_functor_source(inputs, broadcast):
    return f"""
    struct Wide : Elementwise<{inputs}, {broadcast}> {{
      template <class A, class V, class... Rest>
      LANE_FN Values<V, {inputs}> backward(A, V grad_output, Rest...) const {{
        return {{grad_output}};
      }}
    }};
    auto wide(Tensor x) {{
      return run_backward(Wide{{}}, {{{repeat_joined("x", inputs + 1)}}}, 1);
    }}"""


def get_compile_errors(code):
    source = f"""
    #include "bindings/elementwise.h"
    #include "ops/lanes.h"
    namespace paddle_ops {{ {code} }}"""
    command = [*host.get_compile_command([]), "-fsyntax-only", "-x", "c++", "-"]
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    errors = [line for line in process.stderr.splitlines() if "error:" in line]
    assert bool(errors) == bool(process.returncode), process.stderr
    return errors


def test_pass_at_every_limit_compiles():
    assert not get_compile_errors(make_pass_source(per_element=10, broadcast=0, sums=6))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (make_pass_source(per_element=1, broadcast=15, sums=1), "at most 16 operands"),
        (
            make_pass_source(per_element=11, broadcast=0, sums=1),
            "at most 10 operands that are PerElement",
        ),
        (make_pass_source(per_element=1, broadcast=11, sums=1), "at most 10 broadcast inputs"),
        (make_pass_source(per_element=1, broadcast=0, sums=7), "at most 6 values"),
        (make_functor_source(inputs=8, broadcast=0b11111100), "at most 16 operands"),
    ],
    ids=["operands", "per_element", "broadcast", "states", "functor"],
)
def test_pass_above_limit_fails_to_compile(code, message):
    errors = get_compile_errors(code)
    assert errors and message in errors[0], errors
