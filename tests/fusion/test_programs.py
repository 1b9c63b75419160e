"""Fused Python forwards match eager, before and after edits to the values that they read."""

import os
import random
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from tests.support.fused import profile_kernels
from tests.support.programs import CASES, VERSION_DEPENDENT_CASES, Program
from torch_paddle_ops import fuse

WIDTHS = 12, 17, 23


@pytest.fixture(autouse=True)
def _restore_environment():
    with mock.patch.dict(os.environ):
        yield


def make_programs(statements):
    fused, eager = Program(statements), Program(statements)
    fuse(fused.model)
    return fused, eager


def make_input(width):
    generator = torch.Generator().manual_seed(width)
    return torch.randn(2, 3, 4, width, dtype=torch.float64, generator=generator)


def call_both(fused, eager, x):
    """Returns the output, and whether the fused model's whole forward ran as a graph."""
    torch.manual_seed(1)
    with profile_kernels() as kernel_calls:
        actual = fused.model(x)
    torch.manual_seed(1)
    assert_close(actual, eager.model(x))
    return actual, kernel_calls.bias_count == 1


@pytest.mark.parametrize(
    "case", [*CASES, *VERSION_DEPENDENT_CASES], ids=lambda case: case.expression
)
def test_expression_before_and_after_edit_matches_eager(case):
    fused, eager = make_programs([f"x = x + ({case.expression})"])
    calls = [call_both(fused, eager, make_input(w)) for w in (WIDTHS[:1] if case.edit else WIDTHS)]
    if case.is_captured is not None:
        assert calls[-1][1] == case.is_captured, fused.model.fusion_report
    if case.edit:
        capture_count = fused.model.fusion_report.captures
        call_both(fused, eager, make_input(WIDTHS[0]))
        assert fused.model.fusion_report.captures == capture_count or not case.is_captured
        fused.apply_edit(case.edit), eager.apply_edit(case.edit)
        output, is_captured = call_both(fused, eager, make_input(WIDTHS[0]))
        assert not torch.equal(output, calls[0][0])
        assert is_captured or not case.is_captured, fused.model.fusion_report


# Each takes two expressions.
STATEMENTS = [
    ["x = x.sin() * ({0}) - ({1})"],
    ["if x.shape[3] > 15:", "    x = x + ({0})", "else:", "    x = x * ({1})"],
    ["for term in [({0}), ({1})]:", "    x = (x + term).tanh()"],
    ["x = x + sum(value for _, value in dict(a=({0}), b=({1})).items())"],
    ["with torch.no_grad():", "    term = x.cos() * ({0})", "x = x + term + ({1})"],
    ["def add(y, term=({0})): return y + term", "x = add(x) - add(x, ({1})).cos()"],
    ["record = Record(({0}), default=({1}))", "x = x * record.value + record.default"],
    ["first, *rest = ({0}), ({1}), 1", "x = (lambda: x + first)() * rest[0]"],
]


@pytest.fixture
def generator(seed):
    return random.Random(seed)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--cases") // 15))


def test_random_forward_with_random_edits_matches_eager(generator):
    # Few programs get an unsupported case, which leaves the guards of the others untested.
    pool = [case for case in CASES if case.is_captured]
    cases = generator.sample(pool, 6)
    if generator.random() < 0.2:
        unsupported = [case for case in CASES if not case.is_captured and ":=" not in case[0]]
        cases[generator.randrange(6)] = generator.choice(unsupported + VERSION_DEPENDENT_CASES)
    statements = [
        line.format(first.expression, second.expression)
        for first, second in zip(cases[::2], cases[1::2], strict=True)
        for line in generator.choice(STATEMENTS)
    ]
    fused, eager = make_programs(statements)
    edits = ["", *generator.sample([case.edit for case in cases], 4)]
    for edit in edits:
        fused.apply_edit(edit), eager.apply_edit(edit)
        _, is_captured = call_both(fused, eager, make_input(generator.choice(WIDTHS)))
        assert is_captured or not all(c.is_captured for c in cases), fused.model.fusion_report
