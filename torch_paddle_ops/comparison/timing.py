"""The timers of `compare` and of the benchmarks."""

import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping

import torch

_MAX_ROUND_COUNT = 15


def measure_seconds(call: Callable[[], object], devices: Collection[torch.device]) -> float:
    """Returns the wall time of `call`, with `devices` synchronized before and after it."""
    modules = [(torch.get_device_module(device), device) for device in devices]

    def get_synchronized_time() -> float:
        for module, device in modules:
            module.synchronize(device)
        return time.perf_counter()

    start = get_synchronized_time()
    call()
    return get_synchronized_time() - start


def measure_interleaved(
    samplers: Mapping[str, Callable[[], float]], seconds: float, min_round_count: int = 1
) -> dict[str, float]:
    """Returns each sampler's median. Samplers alternate, so that drift affects all equally.

    After `min_round_count` rounds, a sampler that has run for `seconds` is skipped.
    """
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    total_seconds = dict.fromkeys(samplers, 0.0)
    order = random.Random(0)
    for round_index in range(_MAX_ROUND_COUNT):
        for name in order.sample(list(samplers), len(samplers)):
            if round_index < min_round_count or total_seconds[name] < seconds:
                start = time.perf_counter()
                samples[name].append(samplers[name]())
                total_seconds[name] += time.perf_counter() - start
    return {name: statistics.median(times) for name, times in samples.items()}


def measure_median(sample: Callable[[], float], seconds: float) -> float:
    """Returns the median of the samples, one or more, in one round of `measure_interleaved`."""
    deadline = time.perf_counter() + seconds / _MAX_ROUND_COUNT
    samples = [sample()]
    while time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median_low(samples)  # the first sample runs with cold caches
