"""The checkpoint reader's time and memory, on valid and malformed files."""

import io
import json
import os
import pickle
import re
import subprocess
import sys
import tracemalloc
from collections import OrderedDict
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import malformed_checkpoints
from tests.support.malformed_checkpoints import CASES, SPLIT_TABLE, dump_safetensors
from torch_paddle_ops import read_paddle
from torch_paddle_ops.porting import limits


def run_script(*arguments):
    command = [sys.executable, malformed_checkpoints.__file__, *arguments]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return json.loads(subprocess.check_output(command, env=environment))


def test_load_paddle_crafted_files_raise_within_resource_limits():
    messages = run_script()
    unexpected = {
        name: messages[name]
        for name, (_, pattern) in CASES.items()
        if not re.match(f"(?s)load_paddle: .*{pattern}", messages[name])
    }
    assert not unexpected


def test_load_paddle_fuzzed_files_load_or_raise_value_error():
    outcomes = run_script("0", "3000")
    assert isinstance(outcomes, dict), outcomes
    assert outcomes.keys() >= {"loaded", "corrupt", "truncated", "holds", "other"}


def dump_slices(values):
    slices = {f"weight@@.{index}": part for index, part in enumerate(np.split(values, 32))}
    split = {"weight": {"slices": list(slices), "OriginShape": values.shape}}
    return pickle.dumps(slices | {SPLIT_TABLE: split}, 3)


WRITERS = {
    "protocol_0": lambda values: pickle.dumps({"weight": values}, 0),
    "protocol_2": lambda values: pickle.dumps({"weight": values}, 2),
    "protocol_3": lambda values: pickle.dumps({"weight": values}, 3),
    "protocol_4": lambda values: pickle.dumps({"weight": values}, 4),
    "protocol_5": lambda values: pickle.dumps({"weight": values}, 5),
    "slices": dump_slices,
    "safetensors": lambda values: dump_safetensors(
        {"weight": {"dtype": "F32", "shape": values.shape, "data_offsets": [0, values.nbytes]}},
        values.tobytes(),
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_paddle_large_array_has_bounded_peak_memory(name):
    values = np.arange(2**21, dtype="f4")
    file = io.BytesIO(WRITERS[name](values))
    copy_count = 2 if name in ("protocol_0", "protocol_2") else 1  # text is converted to bytes
    tracemalloc.start()
    try:
        state = read_paddle(file)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert torch.equal(state["weight"], torch.from_numpy(values))
    assert 1 < peak_bytes / values.nbytes < copy_count + 0.25


def test_read_paddle_larger_file_has_higher_opcode_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BASE_OPCODES", 100)
    large, small = ({str(k): np.ones(size, "f4") for k in range(50)} for size in (4096, 1))
    assert read_paddle(io.BytesIO(pickle.dumps(large, 4))).keys() == large.keys()
    with pytest.raises(ValueError, match=r"^read_paddle: the file exceeds the limit"):
        read_paddle(io.BytesIO(pickle.dumps(small, 4)))


def test_read_paddle_shared_arrays_and_bytes_load():
    tied = np.ones(1000, "f4")
    # Python has one object for each bytes of length 1, so these arrays share theirs in the memo.
    state = {"a": tied, "b": tied, "c": np.ones(1, "i1"), "d": np.ones(1, "i1")}
    actual = read_paddle(io.BytesIO(pickle.dumps(state, 4)))
    assert actual["a"] is actual["b"]
    actual["c"].add_(1)
    assert (actual["c"].item(), actual["d"].item()) == (2, 1)


def test_read_paddle_python_2_file_loads():
    """It has 8-bit strings, and passes an OrderedDict its items."""
    dtype = b"cnumpy\ndtype\nU\x02i1K\0K\x01\x87R"
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\n)R(K\x01I2\n\x85" + dtype + b"\x89U\x02\xff\x01tb"
    )
    data = b"\x80\x02ccollections\nOrderedDict\nq\x01]](U\x01w" + array + b"ea\x85R."
    assert read_paddle(io.BytesIO(data))["w"].tolist() == [-1, 1]


def test_read_paddle_consecutive_pickles_load_in_order():
    file = io.BytesIO(b"".join(pickle.dumps({key: np.ones(1)}, 4) for key in "ab"))
    assert [list(read_paddle(file)) for _ in range(2)] == [["a"], ["b"]]


def test_read_paddle_python_2_protocol_0_file_loads():
    """Its strings are quoted and escaped."""
    dtype = b"cnumpy\ndtype\n(S'u1'\nI0\nI1\ntR"
    array = b"cnumpy.core.multiarray\n_reconstruct\n(tR(I1\n(L5L\nt" + dtype + b"I00\n"
    data = b"(dp0\nS'w'\np1\n" + array + rb"""S'\xff\n\\\'"'""" + b"\ntbs."
    assert read_paddle(io.BytesIO(data))["w"].tolist() == [255, *b"\n\\'\""]


@pytest.mark.parametrize("protocol", range(6))
def test_read_paddle_each_protocol_preserves_builtin_values(protocol):
    values = {
        "numbers": [1, -(2**70), 0.1, True, False, None],
        "text": ("line\nbreak \\u0041 é 桨", "", b"\xff\0\n", b"", b"long" * 2**15),
        "keys": {0: "cat", None: 1, (1, "a"): 2, 0.5: 3, b"k": 4},
        "sets": [{1, "a"}, frozenset([2])],
        "ordered": OrderedDict(b=1, a=[{}]),
    }
    scalars = [np.float32(0.5), np.int64(3), np.bool_(True), np.uint16(7), np.dtype("f2")]
    arrays = [np.arange(256, dtype="u1"), np.array([2**32 - 1], "u4"), np.array(1.5)]
    actual = read_paddle(io.BytesIO(pickle.dumps([values, scalars, arrays], protocol)))
    assert actual[0] == values
    assert list(map(type, actual[0]["text"])) == list(map(type, values["text"]))
    assert repr(actual[1]) == "[0.5, 3, True, 7, torch.float16]"
    torch.testing.assert_close(actual[2], list(map(torch.from_numpy, arrays)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make_value", "limit"),
    [
        (lambda depth: reduce(lambda inner, _: [inner], range(depth), 0), 100),
        (lambda count: dict.fromkeys(range(count)), 32_768),
    ],
    ids=["nesting", "non_string_keys"],
)
def test_read_paddle_documented_limit_is_exact(make_value, limit):
    assert read_paddle(io.BytesIO(pickle.dumps(make_value(limit)))) == make_value(limit)
    with pytest.raises(ValueError, match=f"exceeds the limit of {limit} "):
        read_paddle(io.BytesIO(pickle.dumps(make_value(limit + 1))))


def test_read_paddle_text_file_object_raises_type_error():
    with pytest.raises(TypeError, match="read_paddle: path is a StringIO"):
        read_paddle(io.StringIO())
