"""The benchmarks' scheduling, result files and reports, and the page generated from them."""

import fcntl
import os
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

pytest.importorskip("matplotlib")

from benchmarks import capture, lists, page
from benchmarks.common.processes import JobFailure, run_in_processes
from benchmarks.common.results import format_table, load_json
from benchmarks.models import __main__ as models
from benchmarks.models import networks, report, worker
from benchmarks.models.lock import DeviceLock
from benchmarks.ops import measurement
from torch_paddle_ops.comparison import timing


def make_tiny_network():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.PReLU(4))


def run_in_this_process(function, jobs, process_count, deadline):
    for job in jobs if time.monotonic() < deadline else ():
        yield from ((job, result) for result in function(job))


@pytest.fixture
def run_models(tmp_path, monkeypatch):
    """Runs benchmarks.models on the CPU, with a tiny network as `compact`."""
    network = networks.Network(make_tiny_network, (), (2, 3, 4, 4))
    monkeypatch.setitem(networks.NETWORKS, "compact", network)
    monkeypatch.setattr(models, "set_compile_cache", lambda directory: None)
    # A job sets these for its whole process.
    monkeypatch.setattr(worker, "autograd_config", SimpleNamespace())
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)

    def run(arguments):
        options = f"compact --device cpu --seconds 0 {arguments}".split()
        monkeypatch.setattr(sys, "argv", ["", *options, "--out", str(tmp_path)])
        models.main()

    return run


def test_models_benchmark_result_file_drops_into_the_page(run_models, tmp_path):
    run_models("--batch-class small --variants fuse --compile-jobs 2")
    results = load_json(tmp_path / "models-cpu-float32-small.json")
    assert str(tmp_path) not in results["command"]
    assert results["networks"]["compact"]["variants"]["fuse"]["step"]["fused_chains"] == [1, 1]
    text = page.render_page("<!-- networks: models-cpu-float32-small -->\n<!-- end -->", tmp_path)
    for expected in "| 1 tuned | fuse | eager |", "| 16×3×64×64 |", "| 1×3×64×64 |", "full speed":
        assert expected in text


@pytest.mark.parametrize(("module", "arguments"), [(lists, ["--device", "cpu"]), (capture, ["2"])])
def test_summary_benchmark_result_file_drops_into_the_page(
    module, arguments, tmp_path, monkeypatch
):
    monkeypatch.setattr(lists, "MODELS", {"tiny": lambda: nn.Linear(16, 16)})
    monkeypatch.setattr(lists, "measure_median", lambda sample, seconds: sample())
    monkeypatch.setattr(sys, "argv", ["", *arguments, "--out", str(tmp_path)])
    module.main()
    (path,) = tmp_path.iterdir()
    text = page.render_page(f"<!-- summary: {path.stem} -->\n<!-- end -->", tmp_path)
    assert f"`python -m {module.__name__} " in text and "|---|" in text


def test_models_benchmark_after_failure_or_deadline_resumes(run_models, tmp_path, monkeypatch):
    calls = []

    def record_call(model):
        def forward(x):
            is_channels_last = x.is_contiguous(memory_format=torch.channels_last)
            calls.append((is_channels_last, torch.backends.cudnn.benchmark))
            if should_fail and model.training:
                raise RuntimeError("no step")
            return model(x)

        return forward

    monkeypatch.setattr(models, "run_in_processes", run_in_this_process)
    monkeypatch.setitem(worker.TRANSFORMS, "reduce-overhead", record_call)
    path, should_fail = tmp_path / "models-cpu-float32.json", True
    options = "--no-eager --variants reduce-overhead --baseline-formats same other --resume"
    with pytest.raises(SystemExit, match="Missing results for compact reduce-overhead, "):
        run_models(f"{options} --cudnn-benchmark on off")
    assert list(dict.fromkeys(calls)) == [(c, b) for b in (False, True) for c in (False, True)]
    failed = load_json(path)["networks"]["compact"]["variants"]
    assert failed["reduce-overhead"]["step"] == {"error": "RuntimeError: no step"}

    should_fail = False
    with pytest.raises(SystemExit):
        run_models(f"{options} --time-limit 0")
    assert load_json(path)["networks"]["compact"]["variants"] == failed
    run_models(options)
    resumed = load_json(path)["networks"]["compact"]["variants"]["reduce-overhead"]
    assert resumed["inference"] == failed["reduce-overhead"]["inference"]
    assert "milliseconds" in resumed["step"]
    run_models(f"{options} --remeasure reduce-overhead --modes step")
    assert "inference" not in load_json(path)["networks"]["compact"]["variants"]["reduce-overhead"]


def test_run_in_processes_crash_and_deadline_keep_other_results():
    # Built-in functions, so that the child processes do not import torch.
    crash, error, hang = "__import__('os')._exit(3)", "1 / 0", "__import__('time').sleep(3600)"
    results = run_in_processes(eval, [crash, error, "[1, 2]"], 1)
    assert [result for _, result in results] == [
        JobFailure("the process exited with code 3"),
        JobFailure("ZeroDivisionError: division by zero"),
        1,
        2,
    ]
    assert not list(run_in_processes(eval, [hang] * 3, 1, time.monotonic() + 0.1))


@pytest.mark.parametrize("release_while_compiling", [False, True])
def test_device_lock_is_free_only_while_compiling(release_while_compiling, tmp_path):
    path, states = tmp_path / "lock", []

    def record_lock_state():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            states.append("free")
        except BlockingIOError:
            states.append("held")
        os.close(descriptor)

    def backend(graph, inputs):
        record_lock_state()
        return lambda *args: record_lock_state() or graph(*args)

    lock = DeviceLock(path, "cpu")
    with lock.hold(release_while_compiling):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    record_lock_state()
    assert states == ["free" if release_while_compiling else "held", "held", "free"]


def test_find_full_speed_late_recording_counts_earlier_calls():
    assert worker.find_full_speed([8, 1, 1, 3, 1.25, 1], 1) == (4, 13)
    assert worker.find_full_speed([1, 1], 1) == (0, 0)


def test_summarize_several_baselines_uses_the_fastest_for_each_network():
    def make_network(times):
        variants = {key: {"step": {"milliseconds": value}} for key, value in times.items()}
        return {"variants": variants | {"compile+other-format": {"step": {"error": "failed"}}}}

    results = {
        "compact": make_network({"eager": 8, "fuse": 1, "compile": 4, "reduce-overhead": 6}),
        "cgnet": make_network({"eager": 1, "fuse": 2, "reduce-overhead+cudnn-benchmark": 0.5}),
        "espnetv2": make_network({"eager": 3, "fuse": 1}),
    }
    table = format_table(report.summarize(results))
    for prefix, mean, minimum in [
        ("2 tuned | fuse | eager", 2, 0.5),
        ("2 tuned | fuse | best baseline", 1, 0.25),
        ("1 untuned | fuse | eager", 3, 3),
    ]:
        cells = table.partition(f"| {prefix} |")[2].split("|")[:2]
        assert list(map(float, cells)) == [mean, minimum]
    assert "untuned | fuse | best" not in table


def test_performance_page_matches_result_files():
    text = (page.DOCS / "performance.md").read_text("utf-8")
    assert text == page.render_page(text, page.DOCS / "results"), "run python -m benchmarks.page"
    names = {name for match in page.BLOCK.finditer(text) for name in match[3].split()}
    assert {path.stem for path in (page.DOCS / "results").iterdir()} <= names


def test_measure_wall_seconds_slow_variant_is_called_three_times(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: 10.0 * len(calls)))
    steps = {"slow": [lambda: calls.append(1)] * 4}
    assert measurement.measure_wall_seconds(steps, "cpu") == {"slow": 10}
    assert len(calls) == 3
