"""Benchmarks whole networks: eager, fuse, torch.compile's modes and our backend.

Each variant of each network runs in its own process. The processes compile side by side, and a lock
lets one at a time run its network. The JSON file is updated after every measurement.
"""

import argparse
import math
import os
import shutil
import time
from pathlib import Path

import torch

from ..common.options import make_parser
from ..common.precision import DTYPES
from ..common.processes import JobFailure, run_in_processes, set_compile_cache
from ..common.results import Row, describe_run, load_json, save_json
from .networks import GROUPS, NETWORKS, SMALL_BATCH_INPUTS
from .report import print_report
from .variants import MODES, NAMES, expand_variants
from .worker import Job, measure_job


def parse_options() -> argparse.Namespace:
    parser = make_parser("benchmarks.models", __doc__)
    add_argument = parser.add_argument
    groups = "; ".join(f"{group} ({', '.join(names)})" for group, names in GROUPS.items())
    add_argument("networks", nargs="*", help=f"networks or groups, by default tuned: {groups}")
    add_argument(
        "--batch-class",
        choices=["large", "small"],
        default="large",
        help=f"small infers at batch 1, and exists for {', '.join(SMALL_BATCH_INPUTS)}",
    )
    add_argument("--batch", type=int, help="with 1, batch norms use their running statistics")
    add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    add_argument("--variants", nargs="+", choices=NAMES, help="in order of priority, after eager")
    add_argument("--no-eager", action="store_true", help="measure only --variants")
    add_argument(
        "--baseline-formats",
        nargs="+",
        choices=["same", "other"],
        help="memory formats of compile and reduce-overhead; by default both on a GPU",
    )
    add_argument(
        "--cudnn-benchmark",
        nargs="+",
        choices=["off", "on"],
        help="for compile and reduce-overhead; by default both on a GPU",
    )
    add_argument(
        "--dtype",
        choices=DTYPES,
        help="of autocast; by default bfloat16 on a GPU and float32 (none) on the CPU",
    )
    add_argument(
        "--memory-format", choices=["contiguous", "channels-last"], help="overrides each network's"
    )
    add_argument("--seconds", type=float, default=0.5, help="duration of each measurement")
    add_argument("--profile", action="store_true", help="list the slowest kernels of a step")
    add_argument("--check", action="store_true", help="also compare fuse with eager in float64")
    add_argument(
        "--compile-jobs",
        type=int,
        help="concurrent processes; by default all cores but two on a GPU, and one on the CPU",
    )
    add_argument("--time-limit", type=float, default=math.inf, help="seconds until the run stops")
    add_argument("--resume", action="store_true", help="keep earlier results and compiled code")
    add_argument(
        "--remeasure", nargs="+", choices=NAMES, default=[], help="variants that --resume discards"
    )
    add_argument("--cache-directory", type=Path, help="parent of the compile cache; default --out")
    options = parser.parse_args()

    is_cuda, is_small = options.device == "cuda", options.batch_class == "small"
    words = options.networks or (SMALL_BATCH_INPUTS if is_small else ["tuned"])
    options.networks = list(dict.fromkeys(n for word in words for n in GROUPS.get(word, [word])))
    if unknown := [name for name in options.networks if name not in NETWORKS]:
        parser.error(f"no network or group is called {', '.join(unknown)}; there are {groups}")
    if is_small and (unknown := [n for n in options.networks if n not in SMALL_BATCH_INPUTS]):
        parser.error(f"--batch-class small has no input shape for {', '.join(unknown)}")
    if options.compile_jobs is None:
        options.compile_jobs = max(1, len(os.sched_getaffinity(0)) - 2) if is_cuda else 1
    if options.compile_jobs < 1:
        parser.error(f"--compile-jobs is {options.compile_jobs}; expected 1 or more")
    names = options.variants or ["fuse", *["reduce-overhead"] * is_cuda, "compile", "backend"]
    options.variants = expand_variants(
        names if options.no_eager else ["eager", *names],
        options.baseline_formats or ["same", *["other"] * is_cuda],
        options.cudnn_benchmark or ["off", *["on"] * is_cuda],
    )
    options.dtype = options.dtype or ("bfloat16" if is_cuda else "float32")
    return options


def get_input_shape(name: str, mode: str, options: argparse.Namespace) -> tuple[int, ...]:
    if options.batch_class == "small":
        batch_size, *sizes = SMALL_BATCH_INPUTS[name]
        batch_size = batch_size if mode == "step" else 1
    else:
        network = NETWORKS[name]
        batch_size, *sizes = network.gpu_input if options.device == "cuda" else network.cpu_input
    return options.batch or batch_size, *sizes


def make_jobs(options: argparse.Namespace, networks: Row, lock_path: Path) -> list[Job]:
    """Returns a job for each variant of each network that lacks a measurement in `networks`."""
    jobs = []
    for variant in options.variants:
        for name in options.networks:
            network, results = NETWORKS[name], networks[name]["variants"].get(str(variant), {})
            shapes = {
                mode: get_input_shape(name, mode, options)
                for mode in options.modes
                if "milliseconds" not in results.get(mode, {})
            }
            has_one_format = len(network.cpu_input) < 4
            if not shapes or (variant.uses_other_format and has_one_format):
                continue
            is_channels_last = network.memory_format == torch.channels_last
            if options.memory_format:
                is_channels_last = options.memory_format == "channels-last"
            job = Job(
                name,
                network,
                variant,
                shapes,
                is_channels_last=is_channels_last != variant.uses_other_format,
                device=options.device,
                dtype=options.dtype,
                seconds=options.seconds,
                lock_path=lock_path,
                should_profile=options.profile,
                should_check=options.check,
            )
            jobs.append(job)
    return jobs


def initialize_results(options: argparse.Namespace, path: Path) -> Row:
    results: Row = describe_run("benchmarks.models", options.device)
    previous = load_json(path) if options.resume and path.exists() else {}
    for key, value in results.items():  # a resumed file describes all of its runs
        values = [*previous.get(key, value).split("; "), value]
        results[key] = "; ".join(dict.fromkeys(values))
    results["networks"] = networks = previous.get("networks", {})
    for name in options.networks:
        inputs = {mode: get_input_shape(name, mode, options) for mode in MODES}
        variants = networks.setdefault(name, {"inputs": inputs, "variants": {}})["variants"]
        for key in [key for key in variants if key.partition("+")[0] in options.remeasure]:
            del variants[key]
    return results


def main() -> None:
    start, options = time.monotonic(), parse_options()
    batch_class = "small" if options.batch_class == "small" else None
    batch = options.batch and f"batch{options.batch}"
    parts = options.device, options.dtype, batch_class, batch, options.memory_format
    conditions = "-".join(filter(None, parts))
    path = options.output_directory / f"models-{conditions}.json"
    cache = (options.cache_directory or options.output_directory) / f"cache-{conditions}"
    if not options.resume and cache.exists():
        shutil.rmtree(cache)
    cache.mkdir(parents=True, exist_ok=True)
    set_compile_cache(cache)
    results = initialize_results(options, path)
    save_json(results, path)

    networks, lock_path = results["networks"], cache / "device.lock"
    jobs, deadline = make_jobs(options, networks, lock_path), start + options.time_limit
    for job, message in run_in_processes(measure_job, jobs, options.compile_jobs, deadline):
        modes = networks[job.name]["variants"].setdefault(str(job.variant), {})
        if isinstance(message, JobFailure):
            missing = [m for m in job.input_shapes if "milliseconds" not in modes.get(m, {})]
            updates = {mode: {"error": message.message} for mode in missing}
        else:
            updates = dict([message])
        modes |= updates
        save_json(results, path)
        for mode, result in updates.items():
            text = result.get("error") or f"{result['milliseconds']:.3f} ms"
            elapsed_seconds = time.monotonic() - start
            print(f"[{elapsed_seconds:3.0f} s] {job.name} {job.variant} {mode}: {text}", flush=True)
    print_report(path)
    if remaining := make_jobs(options, networks, lock_path):
        names = ", ".join(f"{job.name} {job.variant}" for job in remaining)
        raise SystemExit(f"Missing results for {names}; --resume measures them.")


if __name__ == "__main__":
    main()
