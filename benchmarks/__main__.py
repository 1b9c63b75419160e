"""Benchmarks the single ops and the norms, prints a table, and writes JSON and a chart."""

import argparse
import math
import os
import time
from itertools import chain

import torch
from tqdm import tqdm

from .common.options import make_parser
from .common.results import describe_run, save_json
from .ops import cases, measurement, norms, report
from .ops.precompilation import precompile


def parse_options() -> argparse.Namespace:
    parser = make_parser("benchmarks", __doc__)
    add_argument = parser.add_argument
    add_argument(
        "suite",
        nargs="?",
        default="workloads",
        choices=["workloads", "sweep", "rows", "tiny", "scaling", "norms"],
    )
    add_argument(
        "--ops", nargs="+", default=["prelu", "lerp", "pow", *cases.REDUCTIONS, *cases.NORMS]
    )
    add_argument(
        "--dtypes", nargs="+", default=["float32", "bfloat16"], help="for all but the sweeps"
    )
    add_argument(
        "--peers",
        nargs="*",
        choices=["compile", "float16", "liger"],
        dest="baselines",
        help="baselines in addition to eager PyTorch; by default all that the device supports",
    )
    add_argument("--threads", type=int, default=torch.get_num_threads())
    add_argument("--seed", type=int, default=0, help="of the sweep")
    add_argument("--count", type=int, default=60, help="cases in the sweep")
    add_argument("--sizes", type=float, nargs=2, help="element count range of a sweep or norm")
    add_argument("--step", type=int, default=1, help="between row lengths")
    add_argument(
        "--compile-every", type=int, default=1, help="give torch.compile only every n-th shape"
    )
    add_argument(
        "--compile-jobs",
        type=int,
        help="processes that fill torch.compile's cache first; by default half of the cores",
    )
    add_argument(
        "--time-limit", type=float, default=math.inf, help="seconds after which no case starts"
    )
    options = parser.parse_args()
    if options.baselines is None:  # float16 is included for cuDNN's batch norm
        options.baselines = ["compile", *(["float16", "liger"] if options.device == "cuda" else [])]
    if options.compile_jobs is None:
        options.compile_jobs = len(os.sched_getaffinity(0)) // 2
    return options


def select_cases(options: argparse.Namespace) -> list[cases.Case]:
    device, dtypes = options.device, options.dtypes
    min_numel, max_numel = map(int, options.sizes or (1e3, 2e8 if device == "cuda" else 3e7))
    reduction = next((op for op in options.ops if op in cases.REDUCTIONS), "sum")
    suites = {
        "workloads": cases.generate_workloads(device, dtypes),
        "sweep": cases.generate_sweep(options.seed, options.count, min_numel, max_numel),
        "rows": cases.generate_row_lengths(device, dtypes, reduction, options.step),
        "tiny": cases.generate_tiny_cases(),
        "scaling": cases.generate_scaling_cases(device),
        "norms": chain(
            (
                c
                for c in norms.generate_workloads(device, dtypes)
                if not options.sizes or min_numel <= c.numel <= max_numel
            ),
            norms.generate_sweep(options.seed, options.count, min_numel, max_numel),
        ),
    }
    return [case for case in suites[options.suite] if case.op in options.ops]


def main() -> None:
    options, start = parse_options(), time.monotonic()
    torch.set_num_threads(options.threads)
    selected_cases = select_cases(options)
    compiled_shapes = set(
        list(dict.fromkeys(case.x for case in selected_cases))[:: options.compile_every]
    )
    jobs = [
        (
            case,
            options.device,
            is_training,
            [p for p in options.baselines if p != "compile" or case.x in compiled_shapes],
        )
        for case in selected_cases
        for is_training in (False, True)
        if not (is_training and (options.suite == "rows" or "int" in case.dtype))
    ]
    compile_jobs = [job[:3] for job in jobs if "compile" in job[3]]
    measure_case = (norms if options.suite == "norms" else measurement).measure_case
    # Half of the time is reserved for measuring, which compiles any remaining cases.
    precompile(compile_jobs, options.compile_jobs, start + options.time_limit / 2)

    rows, run = [], describe_run("benchmarks", options.device)
    machine = run["machine"]
    stem = options.output_directory / f"{options.suite}-{options.device}"
    for job in tqdm(jobs, options.suite, leave=False, disable=None):
        rows.append(measure_case(*job))
        tqdm.write(report.format_row(rows[-1]))
        save_json(
            run | {"summary": report.summarize(rows), "rows": rows}, stem.with_suffix(".json")
        )
        if time.monotonic() > start + options.time_limit:
            break
    if not rows:
        raise SystemExit("No case of this suite matches the options.")
    print(f"\n{machine}, {len(rows)} of {len(jobs)} cases\n\n{report.format_summary(rows)}")
    report.draw_chart(rows, machine, stem.with_suffix(".png"), by_length=options.suite == "rows")
    print(f"\nWrote {stem}.json and {stem}.png")


if __name__ == "__main__":
    main()
