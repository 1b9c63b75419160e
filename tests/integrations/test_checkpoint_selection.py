"""Checkpoints as people save them: nesting, extra entries, read_paddle and strict=False."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.checkpoints import (
    assert_load_fails,
    assert_same_function,
    from_paddle,
    make_model_pair,
    paddle,
    paddle_nn,
    paddle_on_cpu,  # noqa: F401
    randomize_state,
    save_to_buffer,
)
from torch_paddle_ops import load_paddle, read_paddle

pytestmark = [pytest.mark.usefixtures("paddle_on_cpu"), pytest.mark.filterwarnings("error:load_")]


def convert_to_numpy(state):
    return {key: value.numpy() for key, value in state.items()}


def make_optimizer_state(reference):
    schedule = paddle.optimizer.lr.StepDecay(0.1, 2)
    optimizer = paddle.optimizer.Adam(schedule, parameters=reference.parameters())
    reference(paddle.randn([2, 3])).sum().backward()
    optimizer.step()
    return optimizer.state_dict() | {"master_weights": {"linear_0.w_0": paddle.ones([3, 3])}}


def make_other_state():
    """It shares the keys and shapes of the first layer with make_model_pair's models."""
    return paddle_nn.Sequential(paddle_nn.Linear(3, 3), paddle_nn.Linear(3, 7)).state_dict()


CHECKPOINTS = {
    "paddlegan": lambda state: {"generator": state},
    "paddlegan_training": lambda state: {"epoch": 3, "net_d": make_other_state(), "net_g": state},
    "nested_twice": lambda state: {
        "model": {"model_args": {"sizes": [64, 64]}, "state_dict": convert_to_numpy(state)}
    },
    "epoch_beside_tensors": lambda state: {**state, "epoch": 1, "best": np.float32(0.5)},
    "epoch_beside_arrays": lambda state: {**convert_to_numpy(state), "labels": {0: "cat"}},
    "list": lambda state: [{"step": paddle.ones([1])}, (None, {7: state})],
    "one_dict_under_two_keys": lambda state: {"best": state, "latest": state},
    "bias_with_size_one_axis": lambda state: {**state, "3.bias": state["3.bias"].reshape([1, 2])},
}


@pytest.mark.parametrize("match", ["name", "order"])
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_load_paddle_published_structure_matches_paddle_output(name, strict, match):
    reference, model = make_model_pair()
    file = save_to_buffer(CHECKPOINTS[name](reference.state_dict()))
    load_paddle(model, file, strict=strict, match=match)
    assert_same_function(model, reference, torch.randn(2, 3))


def test_load_paddle_nested_optimizer_state_is_not_a_candidate():
    reference, model = make_model_pair()
    checkpoint = {"opt": make_optimizer_state(reference), "net": reference.state_dict()}
    load_paddle(model, save_to_buffer(checkpoint))
    assert_same_function(model, reference, torch.randn(2, 3))
    assert_load_fails(nn.PReLU(), save_to_buffer(checkpoint), r"match the model at \['net'\]\.")
    assert_load_fails(model, save_to_buffer({"opt": checkpoint["opt"]}), "an optimizer's state")


@pytest.mark.parametrize("strict", [True, False])
def test_load_paddle_several_fitting_state_dicts_raise_with_key_paths(strict):
    (reference, model), (average, _) = make_model_pair(), make_model_pair()
    checkpoint = {"d": make_other_state(), "g": reference.state_dict()}
    checkpoint["ema"] = [{"g": average.state_dict()}]
    pattern = r"2 state dicts that fit the model, at \['g'\], \['ema'\]\[0\]\['g'\]\. .*read_paddle"
    assert_load_fails(model, save_to_buffer(checkpoint), pattern, strict=strict)
    load_paddle(model, read_paddle(save_to_buffer(checkpoint))["ema"][0])
    assert_same_function(model, average, torch.randn(2, 3))


@pytest.mark.parametrize("match", ["name", "order"])
@pytest.mark.parametrize("strict", [True, False])
def test_load_paddle_no_fitting_state_dict_raises_with_closest_errors(strict, match):
    """With strict=False, the state dict at 'd' alone would load."""
    reference, model = make_model_pair()
    model[3] = nn.Linear(3, 5)
    checkpoint = {"d": reference[:1].state_dict(), "g": reference.state_dict()}
    pattern = r"at \['d'\], \['g'\], and none fits.* closest is at \['g'\].*size mismatch"
    assert_load_fails(model, save_to_buffer(checkpoint), pattern, strict=strict, match=match)


def test_load_paddle_invalid_values_do_not_select_another_state_dict():
    reference, model = make_model_pair()
    state = reference.state_dict()
    checkpoint = {"a": {**state, "3.bias": np.full(2, 1e300)}, "b": state}
    assert_load_fails(model, save_to_buffer(checkpoint), "2 state dicts that fit")


class TwiceRegistered(paddle_nn.Layer):
    """Keeps each block in a list and under its own name, as arcface_paddle does."""

    def __init__(self):
        super().__init__()
        self.blocks = paddle_nn.LayerList()
        for index in range(2):
            block = paddle_nn.Sequential(paddle_nn.Linear(3, 3), paddle_nn.BatchNorm1D(3))
            self.blocks.append(self.add_sublayer(f"unit{index}", block))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def make_blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(2)))


@pytest.mark.parametrize("is_nested", [False, True], ids=["name_table", "named_arrays"])
@pytest.mark.parametrize("match", ["name", "order"])
def test_load_paddle_block_under_two_names_loads_into_either(match, is_nested):
    reference, x = randomize_state(TwiceRegistered()), torch.randn(2, 3)
    saved = {"net": reference.state_dict()} if is_nested else reference.state_dict()
    for make_model in (
        lambda blocks: nn.ModuleDict({"blocks": blocks}),
        lambda blocks: nn.ModuleDict({"unit0": blocks[0], "unit1": blocks[1]}),
        lambda blocks: nn.ModuleDict({"unit0": blocks[0], "blocks": blocks, "unit1": blocks[1]}),
    ):
        blocks = make_blocks()
        load_paddle(make_model(blocks), save_to_buffer(saved), match=match)
        assert_same_function(blocks, reference, x)


def test_load_paddle_block_under_two_names_loads_after_renaming():
    reference = randomize_state(TwiceRegistered())
    state = read_paddle(save_to_buffer(reference.state_dict()))
    state = {key.removeprefix("blocks."): value for key, value in state.items()}
    assert_same_function(load_paddle(make_blocks(), state), reference, torch.randn(2, 3))


def test_load_paddle_extra_key_of_another_parameter_raises():
    reference, model = make_model_pair()
    state = reference.state_dict()
    same_values, same_name = state["3.bias"].clone(), state["3.bias"] + 1
    same_name.name = state["3.bias"].name
    for extra in same_values, same_name:
        assert_load_fails(model, save_to_buffer({**state, "copy": extra}), "unexpected key 'copy'")


def assert_same_structure(actual, expected):
    if isinstance(expected, paddle.Tensor):
        assert_close(actual, from_paddle(expected), rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert_same_structure(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_structure(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_read_paddle_returns_what_was_saved(protocol):
    reference, _ = make_model_pair()
    state = reference.state_dict()
    nested = {"epoch": 2, "nets": [state, ("a", 1.5)], "opt": make_optimizer_state(reference)}
    for saved in state, nested, state["3.weight"], reference.parameters():
        assert_same_structure(read_paddle(save_to_buffer(saved, protocol)), saved)


def test_load_paddle_mapping_is_unchanged_and_not_aliased():
    reference, model = make_model_pair()
    state = read_paddle(save_to_buffer(reference.state_dict()))
    expected = copy.deepcopy(state)
    for tensor in load_paddle(model, state).state_dict().values():
        tensor.zero_()
    assert_close(state, expected, rtol=0, atol=0)


def test_load_paddle_mapping_of_model_tensors_uses_values_before_loading():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    first, second = (layer.weight.detach().clone() for layer in model)
    load_paddle(model, {"0.weight": model[1].weight, "1.weight": model[0].weight})
    assert torch.equal(model[0].weight, second.T)
    assert torch.equal(model[1].weight, first.T)


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        (np.ones(2, "f"), "'3.bias' as a numpy.ndarray; expected a torch.Tensor"),
        (torch.ones(2, device="meta"), "'3.bias' is not a dense torch.Tensor with data"),
        (torch.ones(2).to_sparse(), "'3.bias' is not a dense torch.Tensor with data"),
    ],
    ids=["numpy", "meta", "sparse"],
)
def test_load_paddle_mapping_with_unsupported_value_raises(value, pattern):
    reference, model = make_model_pair()
    state = read_paddle(save_to_buffer(reference.state_dict())) | {"3.bias": value}
    assert_load_fails(model, state, f"the mapping .*{pattern}", strict=False)


def test_load_paddle_non_strict_loads_shared_keys_and_warns_once():
    reference, model = make_model_pair()
    model = nn.Sequential(*model[:3], nn.Identity(), nn.BatchNorm1d(3))
    model(torch.randn(4, 3))
    expected_head = copy.deepcopy(model[4].state_dict())
    with pytest.warns(UserWarning) as records:
        load_paddle(model, save_to_buffer(reference.state_dict()), strict=False)
    assert [(str(record.message), record.filename) for record in records] == [
        (
            "load_paddle: missing keys ['4.weight', '4.bias', '4._mean', '4._variance'], "
            "unexpected keys ['3.weight', '3.bias']",
            __file__,
        )
    ]
    assert_same_function(model[:3], reference[:3], torch.randn(2, 3))
    assert_close(model[4].state_dict(), expected_head, rtol=0, atol=0)
    assert (model[1].num_batches_tracked, model[4].num_batches_tracked) == (0, 1)


def test_load_paddle_non_strict_loads_part_of_packed_projection():
    model, weight = nn.MultiheadAttention(2, 1), torch.randn(2, 2)
    expected = model.in_proj_weight.detach().clone()
    expected[2:4] = weight.T
    with pytest.warns(UserWarning, match=r"missing keys \['q_proj.weight', 'v_proj.weight', "):
        load_paddle(model, {"k_proj.weight": weight}, strict=False)
    assert torch.equal(model.in_proj_weight, expected)


def test_load_paddle_non_strict_wrong_shape_or_no_match_raises():
    reference, model = make_model_pair()
    state = reference.state_dict()
    prefixed = {f"backbone.{key}": value for key, value in state.items()}
    pattern = "nothing would be loaded.*missing key '0.weight'.*unexpected key 'backbone.0.weight'"
    assert_load_fails(model, save_to_buffer(prefixed), pattern, strict=False)
    assert_load_fails(model, {}, "nothing would be loaded", strict=False, match="order")
    model[3] = nn.Linear(3, 5)
    assert_load_fails(model, save_to_buffer(state), "size mismatch: '3.weight'", strict=False)


def test_load_paddle_warning_raised_as_error_leaves_model_unchanged():
    reference, model = make_model_pair()
    expected = copy.deepcopy(model.state_dict())
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="missing keys"):
        warnings.simplefilter("error")
        load_paddle(model, save_to_buffer(reference[:1].state_dict()), strict=False)
    assert_close(model.state_dict(), expected, rtol=0, atol=0)
