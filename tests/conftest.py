import random
import re
from collections import defaultdict

import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_paddle_ops._libraries import is_cuda_ready

pytest_plugins = ["tests.support.replay"]
SLOW_TESTS = re.compile(r"larger?_shapes|special_values_and_ties|(depthwise|direct)_matches")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=300, help="examples for each property test")
    parser.addoption("--huge", action="store_true", help="also run tests with over 2^31 elements")
    parser.addoption(
        "--slow-case-stride",
        type=int,
        default=1,
        help="run every N-th case of the slowest parametrized kernel tests",
    )
    parser.addoption(
        "--prebuilt",
        action="store_true",
        help="load build/custom_op_example_*.so without building them",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: needs 20 GiB of memory or more; runs with --huge")
    settings.register_profile(
        "seeded",
        max_examples=config.getoption("--cases"),
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--huge"):
        items[:] = [item for item in items if "huge" not in item.keywords]
    cases_by_test = defaultdict(list)
    for item in items:
        if SLOW_TESTS.search(test_id := item.nodeid.partition("[")[0]):
            cases_by_test[test_id].append(item)
    deselected = set()
    for cases in cases_by_test.values():
        random.Random(0).shuffle(cases)  # or the stride could skip one value of a parameter
        deselected |= {*cases} - {*cases[:: config.getoption("--slow-case-stride")]}
    items[:] = [item for item in items if item not in deselected]


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    assert request.param == "cpu" or is_cuda_ready(0)  # loads the library, for the internal ops
    return request.param


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


@pytest.fixture
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
