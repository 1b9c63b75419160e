"""compare restores NumPy arrays and slots, and preserves existing autograd graphs."""

import array
import random
from collections import namedtuple
from dataclasses import dataclass

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torch_paddle_ops.comparison import runner


class Model(nn.Module):
    __slots__ = ("slot",)

    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.linear = function, nn.Linear(3, 3)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        result = self.function(self, x)
        return self.linear(result if isinstance(result, torch.Tensor) else x)


def run_comparison(model, x=None):
    """Compares eager with itself. The results are equal only if each starts from the same state."""
    inputs = (torch.ones(2, 3) if x is None else x,)
    result = runner.run_comparison(model, inputs, {}, {"other": lambda model: model}, 0, False)
    assert not result.notes and result["other"].inference is not None
    assert result["other"].output_difference == 0
    assert result["other"].gradient_difference == (0 if torch.is_grad_enabled() else None)


ARRAYS = {
    "nan": lambda: numpy.array([1.0, numpy.nan]),
    "zero_dimensional": lambda: numpy.array(1),
    "strided_view": lambda: numpy.arange(12).reshape(3, 4).T[::-2],
    "object": lambda: numpy.array([1, 2**70]),
    "masked": lambda: numpy.ma.array([1, 2], mask=[True, False]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_compare_mutated_numpy_array_is_restored(name):
    def increment(self, x):
        self.arrays["key"][0][...] += 1
        if name == "masked":
            self.arrays["key"][0].mask[:] = False

    values = ARRAYS[name]()
    model = Model(increment, arrays={"key": (values,)}, read_only=numpy.broadcast_to(1, 3))
    run_comparison(model)
    assert model.arrays["key"][0] is values
    assert repr(values) == repr(ARRAYS[name]())


class History(list):
    call_count = 0


class SeededRandom(random.Random):
    pass


def test_compare_mutated_attributes_are_restored():
    def mutate(self, x):
        self.flags[0] ^= 1
        self.flags.append(1)
        self.counts.append(1)
        self.history.call_count += 1
        self.linear.weight.call_count += 1
        self.objects[0].append(1)
        return x * self.generator.random() * (self.bits.random_raw() % 7)

    model = Model(
        mutate,
        flags=bytearray(1),
        counts=array.array("i"),
        history=History(),
        objects=numpy.array([[], None], object),
        generator=SeededRandom(0),
        bits=numpy.random.PCG64(0),
        stateless=random.SystemRandom(),
    )
    model.linear.weight.call_count = 0
    run_comparison(model)
    assert (model.flags, list(model.counts), model.objects[0]) == (b"\0", [], [])
    assert model.history.call_count == model.linear.weight.call_count == 0
    assert model.generator.getstate() == SeededRandom(0).getstate()
    assert model.bits.state == numpy.random.PCG64(0).state


class Counter:
    __slots__ = ("__count", "deleted", "unset")

    def __init__(self):
        self.__count, self.deleted = 0, "value"

    def increment(self):
        self.__count += 1
        return self.__count


class Statistics(Counter):
    __slots__ = "total"


@dataclass(frozen=True, slots=True)
class FrozenRecord:
    values: list


def test_compare_mutated_slots_are_restored():
    def mutate(self, x):
        self.slot += 1
        self.statistics.total.add_(1)
        self.statistics.unset = self.statistics.deleted = 1
        del self.statistics.deleted
        self.record.values.append(1)
        object.__setattr__(self.record, "values", [2])
        return x * self.statistics.increment()

    statistics = Statistics()
    statistics.total = torch.zeros(())
    model = Model(mutate, slot=0, statistics=statistics, record=FrozenRecord([]))
    run_comparison(model)
    assert (model.slot, model.record.values, statistics.total) == (0, [], 0)
    assert statistics.deleted == "value" and not hasattr(statistics, "unset")
    assert statistics.increment() == 1


def test_compare_input_with_slots_is_copied():
    batch = Statistics()
    batch.total = torch.zeros(2, 3)
    run_comparison(Model(lambda self, batch: batch.total.add_(batch.increment())), batch)
    assert not batch.total.any() and batch.increment() == 1


State = namedtuple("State", "hidden")
# Each entry has a function that makes the attributes, and one that reads the tensor from them.
CONTAINERS = {
    "attribute": (lambda tensor: {"state": tensor}, lambda model: model.state),
    "slot": (lambda tensor: {"slot": tensor}, lambda model: model.slot),
    "list": (lambda tensor: {"state": [tensor]}, lambda model: model.state[0]),
    "tuples": (lambda tensor: {"state": (1, State(tensor))}, lambda model: model.state[1].hidden),
}


@pytest.mark.parametrize("is_in_place", [False, True], ids=["read", "in_place"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_compare_non_leaf_attribute_keeps_its_graph(container, is_in_place, device):
    make_attributes, get_tensor = CONTAINERS[container]

    def use_tensor(self, x):
        tensor = get_tensor(self)
        return x * (tensor.add_(1) if is_in_place else tensor)

    source = torch.randn(3, device=device, requires_grad=True)
    tensor, hook_calls = source.sin(), []
    tensor.retain_grad()
    tensor.register_hook(hook_calls.append)
    grad_fn = tensor.grad_fn
    model = Model(use_tensor, **make_attributes(tensor)).to(device)
    run_comparison(model, torch.ones(2, 3, device=device))
    assert get_tensor(model) is tensor and tensor.grad_fn is grad_fn
    assert tensor.grad is None and source.grad is None and not hook_calls
    assert torch.equal(tensor, source.sin())
    tensor.sum().backward()
    assert_close(source.grad, source.cos())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compare_non_leaf_attribute_under_no_grad_keeps_its_graph(mode):
    source = torch.randn(3, requires_grad=True)
    model = Model(lambda self, x: x * self.state.add_(1), state=source.exp())
    with mode():
        run_comparison(model)
    model.state.sum().backward()
    assert_close(source.grad, source.exp())


def test_compare_non_leaf_in_closure_keeps_its_graph():
    source = torch.randn(3, requires_grad=True)
    tensor = source.sin()
    run_comparison(Model(lambda self, x: x * tensor))
    assert source.grad is None
    tensor.sum().backward()
    assert_close(source.grad, source.cos())


def test_compare_timed_call_frees_its_graph():
    outputs = []
    model = Model(lambda self, x: x * self.state, state=torch.ones(3, requires_grad=True).sin())
    model.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    run_comparison(model)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        outputs[0].sum().backward()


@pytest.mark.parametrize("is_view", [False, True], ids=["base", "view"])
def test_compare_buffer_accumulating_output_stays_leaf(is_view):
    def accumulate(self, x):
        self.total += self.linear(x).sum()

    model = Model(accumulate, total=nn.Buffer(torch.zeros(())))
    if is_view:
        model.total = torch.zeros(2)[1]
    run_comparison(model)
    assert model.total == 0 and model.total.is_leaf and not model.total.requires_grad
