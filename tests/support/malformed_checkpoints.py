"""Loads crafted and fuzzed checkpoints, each in a child process with limited memory and CPU time.

Prints each result as JSON. With the arguments SEED and COUNT, it only fuzzes.
"""

import codecs
import io
import json
import os
import pickle
import pickletools
import random
import resource
import struct
import sys
from collections import Counter, OrderedDict
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from torch_paddle_ops import load_paddle

MAX_EXTRA_BYTES = 2**29
MAX_CPU_SECONDS = 30
MAX_MESSAGE_LENGTH = 2000
PROTOCOL = b"\x80\x04"
SPLIT_TABLE = "UnpackBigParamInfor@@"
# 60 levels of (x, x), whose hash or repr has 2**60 steps.
NESTED_PAIRS = b")" + b"q\0h\0\x86" * 60


class Call:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def make_array(shape=(1,), dtype=np.dtype("f4"), data=b"\0" * 4):  # noqa: B008
    constructor, arguments, _ = np.ones(1).__reduce__()
    return Call(constructor, arguments, (1, shape, dtype, False, data))


def dump_pickle(value):
    return pickle.dumps(value, 4)


def dump_with_nested_pairs(make_value):
    value = ()
    for _ in range(60):
        value = (value, value)
    return dump_pickle(make_value(value))


def dump_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def dump_with_length(opcode, length=2**31):
    return PROTOCOL + opcode + struct.pack("<Q", length)


def dump_keys(keys):
    """A dict, without hashing its keys in this process."""
    items = (pickle.dumps(key, 2)[2:-1] + b"N" for key in keys)
    return PROTOCOL + b"}(" + b"".join(items) + b"u."


def dump_shared(make_value, shared, count=10_000):
    return dump_pickle({f"key{index}": make_value(shared) for index in range(count)})


def dump_cycle():
    state = {"weight": ([],)}
    state["weight"][0].extend([state, state["weight"]])
    return dump_pickle(state)


def dump_one_name():
    """Comparing the arrays once per key would read 160 GiB."""
    arrays = np.zeros((2, 2**20), "f4")
    arrays[1, -1] = 1
    state = dict(zip((f"key{index}" for index in range(40_000)), cycle(list(arrays))))
    return dump_pickle(state | {"StructuredToParameterName@@": dict.fromkeys(state, "name")})


def dump_repeated_slices():
    names = [f"weight@@.{index}" for index in range(2000)]
    split = {"weight": {"slices": names, "OriginShape": (2000 * 2**18,)}}
    return dump_pickle(dict.fromkeys(names, np.zeros(2**18, "f4")) | {SPLIT_TABLE: split})


def dump_safetensors_entry(**fields):
    entry = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | fields
    return dump_safetensors({"weight": entry}, b"\0" * 4)


TUPLE_KEY, OPCODE_LIMIT = "has a key of type tuple", r"exceeds the limit of 100\d{4} opcodes"
NESTING_LIMIT, KEY_LIMIT = "limit of 100 levels", "limit of 32768 keys that are not strings"
NO_TENSORS = "missing key '_weight'"
TRUNCATED, INVALID_SHAPE = r"truncated.*expected \d+ bytes", "'weight' has an invalid shape"
# Each entry has a function that makes the file, and a pattern for the error message.
CASES = {
    "deep_key": (lambda: PROTOCOL + b"})" + b"\x85" * 500_000 + b"Ns.", NESTING_LIMIT),
    "deep_list": (lambda: PROTOCOL + b"]" * 200_000 + b"a" * 199_999 + b".", NESTING_LIMIT),
    "nested_pairs_key": (lambda: PROTOCOL + b"}" + NESTED_PAIRS + b"Ns.", TUPLE_KEY),
    "nested_pairs_in_set": (lambda: PROTOCOL + b"\x8f(" + NESTED_PAIRS + b"\x90.", TUPLE_KEY),
    "nested_pairs_in_frozenset": (lambda: PROTOCOL + b"(" + NESTED_PAIRS + b"\x91.", TUPLE_KEY),
    "nested_pairs_in_set_call": (
        lambda: dump_with_nested_pairs(lambda pairs: Call(set, ([pairs],))),
        TUPLE_KEY,
    ),
    "nested_pairs_in_dict_call": (
        lambda: dump_with_nested_pairs(lambda pairs: Call(OrderedDict, ([[pairs, 1]],))),
        TUPLE_KEY,
    ),
    "nested_pairs_dtype": (
        lambda: dump_with_nested_pairs(
            lambda pairs: {"weight": make_array(dtype=Call(np.dtype, (pairs,)))}
        ),
        "'weight' has no dtype",
    ),
    "nested_pairs_slice_name": (
        lambda: dump_with_nested_pairs(lambda pairs: {SPLIT_TABLE: {"a": {"slices": [pairs]}}}),
        "corrupt.*of type tuple",
    ),
    "cycle": (dump_cycle, "holds a dict that contains itself"),
    "bytearray_length": (partial(dump_with_length, pickle.BYTEARRAY8), TRUNCATED),
    "bytes_length": (partial(dump_with_length, pickle.BINBYTES8), TRUNCATED),
    "text_length": (partial(dump_with_length, pickle.BINUNICODE8), TRUNCATED),
    "short_text_length": (lambda: PROTOCOL + pickle.BINUNICODE + b"\xff" * 4, TRUNCATED),
    "frame_length": (partial(dump_with_length, pickle.FRAME), TRUNCATED),
    "memo_index": (lambda: PROTOCOL + b"Nr\xff\xff\xff\x7f.", OPCODE_LIMIT),
    "many_containers": (lambda: PROTOCOL + pickle.EMPTY_SET * 1_100_000 + b".", OPCODE_LIMIT),
    "colliding_keys": (
        lambda: dump_keys(index * sys.hash_info.modulus for index in range(100_000)),
        "has a key of type int",
    ),
    "many_tuple_keys": (lambda: dump_keys((index, 0) for index in range(20_000)), KEY_LIMIT),
    "nested_pairs_value": (lambda: dump_with_nested_pairs(lambda pairs: {"a": pairs}), NO_TENSORS),
    "constructor_as_value": (
        lambda: dump_pickle({"weight": OrderedDict}),
        "corrupt.*of type method",
    ),
    "many_state_dicts": (
        lambda: dump_shared(lambda array: {"weight": array}, np.ones(1)),
        "limit of 1000 state dicts",
    ),
    "shared_text_as_bytes": (
        lambda: dump_shared(lambda text: Call(codecs.encode, (text, "latin1")), "a" * 2**20),
        "arrays that total more than its own",
    ),
    "one_name_for_unequal_arrays": (dump_one_name, "unexpected key 'key0'"),
    "unterminated_line": (lambda: b"(V" + b"a" * 10**6, "truncated file"),
    "huge_integer_key": (
        lambda: PROTOCOL + pickle.dumps(1 << 2**25, 2)[2:-1] + b"q\0}(" + b"h\0N" * 10**5 + b"u.",
        "has a key of type int",
    ),
    "long_key": (lambda: dump_pickle({"k" * 10**6: 1}), "1000000 characters; the limit is 1024"),
    "long_global_name": (lambda: PROTOCOL + b"c" + b"m" * 10**6 + b"\nf\n.", "within 1024 bytes"),
    "long_dtype_code": (
        lambda: dump_pickle({"weight": make_array(dtype=Call(np.dtype, ("f" * 10**6,)))}),
        r"as 'f+\.\.\.f+', which is no dtype",
    ),
    "huge_size": (lambda: dump_pickle({"weight": make_array((1 << 2**21,) * 60)}), INVALID_SHAPE),
    "sequence_as_size": (lambda: dump_pickle({"weight": make_array(([0], 2**30))}), INVALID_SHAPE),
    "negative_sizes": (lambda: dump_pickle({"weight": make_array((-1, -1))}), INVALID_SHAPE),
    "many_dimensions": (lambda: dump_pickle({"weight": make_array((1,) * 10**5)}), INVALID_SHAPE),
    "shared_list_copies": (
        lambda: dump_shared(lambda items: Call(tuple, (items,)), [None] * 10**5),
        OPCODE_LIMIT,
    ),
    "shared_array_data": (
        lambda: dump_shared(lambda data: make_array((2**18,), data=data), bytes(2**20)),
        "arrays that total more than its own",
    ),
    "shared_dict": (
        lambda: dump_shared(lambda inner: inner, dict.fromkeys(map(str, range(10**5)))),
        NO_TENSORS,
    ),
    "shared_state_dict": (
        lambda: dump_shared(lambda inner: inner, {"weight": np.ones(2)}),
        r"does not match the model at \['key0'\]",
    ),
    "repeated_slices": (dump_repeated_slices, "'weight' has data of type NoneType"),
    "safetensors_header_length": (lambda: struct.pack("<Q", 2**31) + b"{}", TRUNCATED),
    "safetensors_data_length": (lambda: dump_safetensors_entry(data_offsets=[0, 2**31]), TRUNCATED),
    "safetensors_gap": (lambda: dump_safetensors_entry(data_offsets=[4, 8]), "at offset 0"),
    "safetensors_shape": (lambda: dump_safetensors_entry(shape=["a", 2**31]), INVALID_SHAPE),
    "safetensors_tokens": (
        lambda: dump_safetensors(b'{"a":[' + b"[]," * 600_000 + b"0]}"),
        "exceeds the limit",
    ),
    "safetensors_depth": (lambda: dump_safetensors(b'{"a":' + b"[" * 10**5), "RecursionError"),
}


def load_file(data, model):
    """Returns "loaded" or the error's message. A real file allocates what is asked of `read`."""
    try:
        load_paddle(model, io.BufferedReader(io.BytesIO(data)))
    except ValueError as error:
        assert not isinstance(error.__cause__, MemoryError), "out of memory"
        assert len(str(error)) <= MAX_MESSAGE_LENGTH, "the message is too long"
        return str(error)
    return "loaded"


def make_seed_files():
    state = {"weight": np.ones((3, 2), "f4"), "bias": np.ones(2, "f4")}
    slices = {"a": np.ones(4, "f4"), "b": np.ones(2, "f4"), "bias": ("name", state["bias"])}
    slices[SPLIT_TABLE] = {"weight": {"slices": ["a", "b"], "OriginShape": (3, 2)}}
    nested = {"net": OrderedDict(state), (1, 2.5): [{3}, frozenset([2**70]), np.float32(1), b""]}
    header = {
        "weight": {"dtype": "F32", "shape": [3, 2], "data_offsets": [0, 24]},
        "bias": {"dtype": "F32", "shape": [2], "data_offsets": [24, 32]},
    }
    values = state, slices, nested
    pickles = [pickle.dumps(value, protocol) for value in values for protocol in range(6)]
    return pickles, dump_safetensors(header, bytes(32))


def split_opcodes(data):
    offsets = [offset for _, _, offset in pickletools.genops(data)]
    return [data[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)]


def fuzz(seed, count):
    """Mutates valid files by whole opcodes, which reaches the later checks, and by bytes."""
    generator, model, outcomes = random.Random(seed), torch.nn.Linear(3, 2), Counter()
    pickles, safetensors = make_seed_files()
    files = [*map(split_opcodes, pickles), [bytes([byte]) for byte in safetensors]]
    extremes = [pickle.dumps(value, 2)[2:-1] for value in (-1, 2**31, 2**63, 1 << 20_000, 1e308)]
    extremes += [NESTED_PAIRS, b"\x85" * 1000, dump_with_length(pickle.BYTEARRAY8)[2:]]
    for _ in range(count):
        tokens = list(generator.choice(files))
        for _ in range(generator.randint(1, 3)):
            index = generator.randrange(len(tokens))
            corrupted = bytearray(tokens[index] or b"\0")
            corrupted[generator.randrange(len(corrupted))] = generator.randrange(256)
            sources = tokens, generator.choice(files), extremes, [corrupted], [b""]
            tokens[index : index + generator.randint(0, 1)] = [
                generator.choice(generator.choice(sources))
            ]
        message = load_file(b"".join(tokens), model)
        categories = "loaded", "does not match", "corrupt", "truncated", "holds"
        outcomes[next((category for category in categories if category in message), "other")] += 1
    return outcomes


def run_with_limits(function, cpu_seconds=MAX_CPU_SECONDS):
    """The function's result, or the exit code of a child process that gave none."""
    read_descriptor, write_descriptor = os.pipe()
    if (process_id := os.fork()) == 0:
        try:
            page_count = int(Path("/proc/self/statm").read_text().split()[0])
            max_bytes = page_count * resource.getpagesize() + MAX_EXTRA_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
            resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.write(write_descriptor, json.dumps(function()).encode())
        except BaseException as error:
            os.write(write_descriptor, json.dumps(f"failed: {error!r:.200}").encode())
        finally:
            os._exit(0)
    os.close(write_descriptor)
    with open(read_descriptor) as pipe:
        output = pipe.read()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    return json.loads(output) if output else f"failed: exit code {exit_code}"


def main():
    torch.set_num_threads(1)
    if len(sys.argv) > 1:
        seed, count = map(int, sys.argv[1:])
        results = run_with_limits(partial(fuzz, seed, count), MAX_CPU_SECONDS + count // 500)
    else:
        results = {
            name: run_with_limits(partial(load_file, make_file(), torch.nn.PReLU()))
            for name, (make_file, _) in CASES.items()
        }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
