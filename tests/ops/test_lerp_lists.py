"""lerp_ of two lists."""

import copy

import pytest
import torch
from hypothesis import given
from torch.testing import assert_close

from tests.support import reference
from tests.support.cases import SEEDS, draw_shape, draw_tensor, make_seeded_rng
from tests.support.marks import each_dispatch_path
from tests.support.reference import (
    FLOATS,
    assert_kernels_called,
    assert_rounded,
    force_decomposition,
    to_float64,
)
from tests.support.tensors import make_inference_tensor
from torch_paddle_ops import functional as F


def check_lerp_lists(xs, ys, weight, is_single_call):
    before = [x.clone() for x in xs]
    with assert_kernels_called() as recorder:
        assert F.lerp_(xs, ys, weight) is xs
    if is_single_call:
        assert [name for name in recorder.names if "paddle_ops" in name] == [
            "paddle_ops::lerp_overwrite_all"
        ]
    for actual, old, other in zip(xs, before, ys, strict=True):
        promoted = torch.promote_types(old.dtype, other.dtype)
        number = torch.as_tensor(weight, dtype=torch.float64, device=old.device)
        x, y, w = (to_float64(t, promoted) for t in (old, other, number))
        scale = (x.abs().nan_to_num(0, 0) + y.abs().nan_to_num(0, 0)) * (1 + w.abs())
        assert_rounded(actual, reference.compute_lerp(x, x, y, w)[0], scale)


@given(seed=SEEDS)
def test_lerp_lists_with_random_inputs_matches_float64(device, seed):
    rng = make_seeded_rng(seed)
    xs, ys = [], []
    for _ in range(rng.randrange(5)):
        shape, has_special_values = draw_shape(rng), rng.random() < 0.3
        xs.append(
            draw_tensor(
                rng, shape, rng.choice(FLOATS), device, has_special_values, may_expand=False
            )
        )
        dtype = rng.choice([xs[-1].dtype, xs[-1].dtype, *FLOATS])
        ys.append(draw_tensor(rng, shape[rng.random() < 0.1 :], dtype, device, has_special_values))
    weight = rng.choice([0, 1, 0.5, 0.001, rng.uniform(-1, 2)])
    if rng.random() < 0.5:
        weight = torch.tensor(weight, dtype=rng.choice(FLOATS), device=rng.choice(["cpu", device]))
    check_lerp_lists(xs, ys, weight, is_single_call=False)


DTYPE_PAIRS = [(x, y) for x in FLOATS[:3] for y in FLOATS[:3]] + [
    (FLOATS[3], y) for y in FLOATS[2:]
]


@pytest.mark.parametrize("weight", [None, *FLOATS], ids=str)
def test_lerp_lists_with_any_dtype_size_and_alignment_uses_one_call(weight, device):
    sizes = [0, 1, 7, 8, 1023, 4096, 8200, 70001]
    xs, ys = [], []
    for x_dtype, y_dtype in DTYPE_PAIRS:
        for size in sizes:
            for x_offset, y_offset in (0, 0), (1, 0), (0, 3):
                xs.append(torch.randn(size + x_offset, device=device).to(x_dtype)[x_offset:])
                ys.append(torch.randn(size + y_offset, device=device).to(y_dtype)[y_offset:])
    check_lerp_lists(
        xs,
        ys,
        torch.tensor(0.3, dtype=weight, device=device) if weight else 0.3,
        is_single_call=True,
    )


def test_lerp_lists_on_adjacent_views_preserves_gaps(device):
    """Uses more pairs than fit in one kernel launch."""
    buffer = torch.zeros(500, 37, device=device)
    check_lerp_lists(
        list(buffer[:, :36]), list(torch.ones_like(buffer)[:, :36]), 0.25, is_single_call=True
    )
    check_lerp_lists(list(buffer), list(torch.ones_like(buffer)), 0, is_single_call=True)
    assert not buffer[:, 36].any()


def test_lerp_lists_with_mixed_memory_formats_uses_one_call(device):
    contiguous = [torch.randn(8, 5, size, size, device=device) for size in (3, 3, 3, 1, 1, 1)]
    channels_last = [t.to(memory_format=torch.channels_last) for t in contiguous]
    xs = [
        channels_last[0],
        channels_last[1].clone(),
        contiguous[2],
        channels_last[3],
        contiguous[4],
    ]
    ys = [channels_last[2], contiguous[0], channels_last[1], contiguous[5], channels_last[5]]
    check_lerp_lists(xs, ys, 0.7, is_single_call=True)


def test_lerp_lists_matches_lerp_bitwise(device):
    xs, ys = ([torch.randn(n, device=device) for n in (5, 100_003, 64)] for _ in "xy")
    expected = [F.lerp(x, y, 0.123) for x, y in zip(xs, ys, strict=True)]
    assert_close(F.lerp_(xs, ys, 0.123), expected, rtol=0, atol=0)


def make_tied_model(device):
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3, device=device) for _ in range(3)))
    model[2].weight = model[0].weight
    return model


def compile_function(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("dispatch_path", [lambda f: f, force_decomposition, compile_function])
@pytest.mark.parametrize("strided", [False, True])
def test_lerp_lists_with_tied_weights_updates_once(dispatch_path, strided, device):
    average, model = make_tied_model(device), make_tied_model(device)
    xs, ys = list(average.state_dict().values()), list(model.state_dict().values())
    if strided:
        xs.append(torch.randn(6, device=device)[::2]), ys.append(torch.randn(3, device=device))
    expected = [x.double().lerp(y.double(), 0.25).float() for x, y in zip(xs, ys, strict=True)]
    dispatch_path(lambda xs, ys: F.lerp_(xs, ys, 0.25))(xs, ys)
    assert_close(xs, expected)


ALIASED_LISTS = {
    "one x, two ys": lambda t: ([t[0], t[0]], [t[1], t[2]]),
    "dependent pairs": lambda t: ([t[1], t[0]], [t[2], t[1]]),
    "dependent pairs reversed": lambda t: ([t[0], t[1]], [t[1], t[2]]),
    "swapped pairs": lambda t: ([t[0], t[1]], [t[1], t[0]]),
    "slice of another x": lambda t: ([t[0], t[0, 1:]], [t[1], t[2, 1:]]),
    "columns": lambda t: ([t[:, 0], t[:, 1]], [t[:, 2], t[:, 3]]),
    "x is y": lambda t: ([t[0], t[1]], [t[0], t[2]]),
}


@pytest.mark.parametrize("make_lists", ALIASED_LISTS.values(), ids=ALIASED_LISTS)
def test_lerp_lists_with_aliased_pairs_updates_in_order(make_lists, device):
    actual = torch.randn(3, 5, device=device)
    expected = actual.double()
    for x, y in zip(*make_lists(expected), strict=True):
        x.lerp_(y, 0.25)
    F.lerp_(*make_lists(actual), 0.25)
    assert_close(actual, expected.float())


def free_storage(t):
    t.untyped_storage().resize_(0)
    return t


INVALID_PAIRS = {
    "position 1": lambda t: (t, t.new_ones(5)),
    "expected x's shape": lambda t: (t, t.new_ones(2, 4)),
    "x has dtype torch.int64": lambda t: (t.long(), t.long()),
    "y has dtype torch.bool": lambda t: (t, t.bool()),
    "y has dtype torch.complex64": lambda t: (t, t.cfloat().conj()),
    "y is on device meta": lambda t: (t, t.to("meta")),
    "leaf Variable": lambda t: (t.clone().requires_grad_(), t),
    "inference tensor": lambda t: (make_inference_tensor(t), t),
    "more than one element": lambda t: (t[:1].expand(4), t.clone()),
    "y and x overlap": lambda t: (t[1:], t[:-1]),
    "storage is smaller": lambda t: (t, free_storage(t.clone())),
    "y is a torch.sparse_coo": lambda t: (t, t.to_sparse()),
    "x is a nested": lambda t: (torch.nested.nested_tensor([t]), t),
    r"y\[1\] is a NoneType": lambda t: (t, None),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("message", INVALID_PAIRS)
def test_lerp_lists_with_invalid_pair_raises_without_mutation(message, device):
    first, last = torch.zeros(2, 4, device=device)
    x, y = INVALID_PAIRS[message](torch.ones(4, device=device))
    with pytest.raises((RuntimeError, TypeError), match=message):
        F.lerp_([first, x, last], [first + 1, y, last + 1], 0.5)
    assert not first.any() and not last.any() and first._version == 0


@pytest.mark.parametrize(
    ("message", "make_arguments"),
    [
        ("x has 2 tensors but y has 1", lambda xs, ys: (xs, ys[:1], 0.5)),
        ("y is a Tensor; expected two lists", lambda xs, ys: (xs, ys[0], 0.5)),
        (r"x is a dict; .* values\(\)", lambda xs, ys: (dict(enumerate(xs)), ys, 0.5)),
        (r"x is a PReLU; .* parameters\(\)", lambda xs, ys: (torch.nn.PReLU(), ys, 0.5)),
        ("weight is a list", lambda xs, ys: (xs, ys, [0.5, 0.5])),
        ("weight is a complex", lambda xs, ys: (xs, ys, 1j)),
        (r"weight has shape \[4\]", lambda xs, ys: (xs, ys, ys[0])),
        ("weight has dtype torch.int64", lambda xs, ys: (xs, ys, torch.tensor(1))),
        ("weight is on device meta", lambda xs, ys: (xs, ys, torch.ones((), device="meta"))),
        ("weight and x overlap", lambda xs, ys: (xs, ys, xs[1][2])),
    ],
)
def test_lerp_lists_with_invalid_arguments_raises_without_mutation(message, make_arguments, device):
    xs, ys = (list(torch.full((2, 4), value, device=device)) for value in (0.5, 1.0))
    with pytest.raises((RuntimeError, TypeError), match=message):
        F.lerp_(*make_arguments(xs, ys))
    assert all((x == 0.5).all() for x in xs)


def test_lerp_lists_with_negative_views_or_mixed_devices_is_correct(device):
    ones = torch.ones(3, device=device)
    xs = [ones * 0, torch._neg_view(ones * 1), torch.zeros(2), torch.zeros(2, device="meta")]
    ys = [torch._neg_view(ones), ones, torch.ones(2), torch.ones(2, device="meta")]
    for selection in slice(0, 1), slice(1, 2), slice(2, 4):
        F.lerp_([ones * 0, *xs[selection]], [ones, *ys[selection]], 0.25)
    assert [x[0].item() for x in xs[:3]] == [-0.25, -0.5, 0.25]


def test_lerp_lists_accepts_module_collections(device):
    initial_model, model = make_tied_model(device), make_tied_model(device)
    pairs = zip(initial_model.parameters(), model.parameters(), strict=True)
    expected = [x.lerp(y, 0.25) for x, y in pairs]
    for get_tensors in (
        lambda m: m.parameters(),
        lambda m: m.state_dict().values(),
        lambda m: tuple(m.parameters()),
        lambda m: torch.nn.ParameterList(m.parameters()),
    ):
        average = copy.deepcopy(initial_model)
        with torch.no_grad(), assert_kernels_called("lerp_overwrite_all"):
            F.lerp_(get_tensors(average), get_tensors(model), 0.25)
        assert_close(list(average.parameters()), expected)


@each_dispatch_path
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_lerp_lists_increments_versions(dispatch_path, mode, device):
    xs = [torch.randn(5, device=device, requires_grad=True).exp() for _ in range(2)]
    with mode():
        dispatch_path(F.lerp_)(xs, [torch.ones_like(x) for x in xs], 0.5)
    for x in xs:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            x.sum().backward()


def test_lerp_lists_supports_gradients_and_vmap(device):
    def run_lerp(a, b, y, weight):
        return tuple(F.lerp_([a * 1, b * 1], [y, y], weight))

    inputs = [torch.rand(shape, dtype=torch.float64, device=device) for shape in (3, 3, 3, ())]
    batches = [torch.stack([t, t * 2]) for t in inputs]
    expected = [t.lerp(batches[2], batches[3][:, None]) for t in batches[:2]]
    assert_close(list(torch.vmap(run_lerp)(*batches)), expected)
    assert torch.autograd.gradcheck(
        run_lerp, [t.requires_grad_() for t in inputs], check_forward_ad=True
    )


def test_compiled_lerp_lists_with_changing_weight_is_correct(device):
    update = torch.compile(lambda xs, ys, weight: F.lerp_(xs, ys, weight), fullgraph=True)
    xs, ys = ([torch.randn(n, device=device) for n in (3, 40)] for _ in "xy")
    for weight in 0.25, 0.75, 0.125:
        expected = [x.lerp(y, weight) for x, y in zip(xs, ys, strict=True)]
        update(xs, ys, weight)
        assert_close(xs, expected)
