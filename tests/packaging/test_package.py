"""The package as a whole: loading, the report, stored models, examples, docs and the benchmark."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_paddle_ops
from tests.support.processes import ROOT, run_python
from tests.support.reference import assert_kernels_called
from torch_paddle_ops._libraries import INSTRUCTION_SET

INSTRUCTION_SETS = ["default", "avx2", "avx512"]
CUDA_SCRIPT = """
import torch, warnings
from torch_paddle_ops import functional as F
warnings.simplefilter("always")
x = torch.tensor([-2.0, 3.0], device="cuda", requires_grad=True)
F.sum(F.prelu(x, x.new_tensor(0.25)), 0).backward()
print(x.grad.tolist())
"""


@pytest.mark.parametrize("name", INSTRUCTION_SETS[: INSTRUCTION_SETS.index(INSTRUCTION_SET)])
def test_kernels_lower_instruction_set_pass_kernel_tests(name):
    environment = {"ATEN_CPU_CAPABILITY": name, "CUDA_VISIBLE_DEVICES": ""}
    assert f"CPU instruction set: {name}," in run_python("-m", "torch_paddle_ops", **environment)
    files = [
        "kernels/test_properties.py",
        "kernels/test_norm_kernels.py",
        "kernels/test_activations.py",
        "kernels/test_layouts.py",
        "ops/test_pow_accuracy.py",
        "ops/test_pow_rules.py",
        "ops/test_special_values.py",
        "ops/test_reductions.py",
        "ops/test_in_place.py",
        "ops/test_xpu.py",
        "kernels/test_execution.py",
    ]
    selection = [
        *(f"tests/{file}" for file in files),
        "-k",
        # The argument checks are the same on every instruction set.
        "not inductor and not compile and not leak and not random_arguments",
    ]
    options = "-qx", "-p", "no:cacheprovider", "--cases", "100", "--slow-case-stride", "3"
    assert " passed" in run_python("-m", "pytest", *options, *selection, **environment)


def test_main_module_prints_versions_and_kernels():
    report = run_python("-m", "torch_paddle_ops")
    assert f"torch_paddle_ops {torch_paddle_ops.__version__}, torch {torch.__version__}" in report
    assert f"CPU instruction set: {INSTRUCTION_SET}" in report
    assert "CUDA kernels: " in report


def copy_package_without(pattern, directory):
    shutil.copytree(
        Path(torch_paddle_ops.__file__).parent,
        directory / "torch_paddle_ops",
        ignore=shutil.ignore_patterns(pattern),
    )


def test_import_without_kernels_or_with_old_torch_suggests_install(tmp_path):
    copy_package_without("*.so", tmp_path)
    assert "pip install -e ." in run_python(
        "-c", "import torch_paddle_ops", cwd=tmp_path, fails=True
    )
    old = (
        "import torch; torch.__version__ = type(torch.__version__)('2.9.1'); "
        "import torch_paddle_ops"
    )
    assert "not 2.9.1: pip install -U torch" in run_python("-c", old, fails=True)


def test_import_with_only_other_instruction_sets_names_missing_one(tmp_path):
    copy_package_without("_kernels_default.so", tmp_path)
    output = run_python(
        "-c",
        "import torch_paddle_ops",
        cwd=tmp_path,
        fails=True,
        ATEN_CPU_CAPABILITY="default",
    )
    assert "no compiled kernels for the CPU instruction set in use, default" in output


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_op_without_library_falls_back_and_warns_once(tmp_path):
    copy_package_without("*cuda*", tmp_path)
    (tmp_path / "torch_paddle_ops" / "_kernels_cuda.txt").write_text("the cause\nthe fix")
    output = run_python("-c", CUDA_SCRIPT, cwd=tmp_path)
    assert "[0.25, 1.0]" in output
    assert output.count("the cause. To get them, the fix") == 1


@pytest.mark.skipif(
    not (torch.cuda.is_available() and shutil.which("nvcc")), reason="needs a GPU and nvcc"
)
def test_cuda_op_other_architecture_suggests_rebuild(tmp_path):
    copy_package_without("*cuda*", tmp_path)
    major, minor = torch.cuda.get_device_capability()
    other = "sm_75" if major > 7 else "sm_80"
    build = f"nvcc -std=c++20 -shared -Xcompiler=-fPIC -gencode=arch=compute_75,code={other}"
    library = tmp_path / "torch_paddle_ops" / "_kernels_cuda.so"
    sources = [f"-I{ROOT / 'csrc'}", ROOT / "csrc" / "cuda" / "runtime.cu"]
    subprocess.check_call([*build.split(), *sources, "-o", library])
    output = run_python("-c", CUDA_SCRIPT, cwd=tmp_path)
    assert "[0.25, 1.0]" in output
    assert output.count("no kernel image") == 1
    assert f"TORCH_CUDA_ARCH_LIST={major}.{minor} pip install" in output


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_op_with_privateuse1_backend_runs():
    script = f"{CUDA_SCRIPT}torch.utils.rename_privateuse1_backend('other')\n"
    assert "tensor(1.," in run_python("-c", script + "print(F.sum(x.detach(), 0))")


def test_kernels_small_thread_stack_run():
    script = """
import threading, torch
from torch_paddle_ops import functional as F
def step():
    x = torch.full((8, 8), -1.0, dtype=torch.float64, requires_grad=True)
    F.max(F.prelu(x, torch.ones(8)), 1).sum().backward()
    print(x.grad.sum().item())
step()
threading.stack_size(128 << 10)
threading.Thread(target=step).start()
"""
    assert run_python("-c", script).count("8.0") == 2


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_stored_models_from_each_release_load_and_match(version):
    stored = torch.load(ROOT / "tests" / "stored" / f"{version}.pt", weights_only=False)
    for model, arguments, expected in stored:
        with assert_kernels_called() as recorder:
            torch.testing.assert_close(model(*arguments), expected)
        assert any(name.startswith("paddle_ops::") for name in recorder.names)


@pytest.mark.parametrize(
    ("name", "expected_pattern"),
    [
        (
            "digits",
            r"fuse +[\d.]+ ms (.*\n)*2: fused with 0, 1\n(.*\n)*fused accuracy 9\d\.\d%\n"
            r"agreement: the same prediction for 3[56]\d of 360",
        ),
        ("token_shift", r"mix: 0\.0000"),
        ("gem_pooling", r"trained p: 4\.50"),
        (
            "ema",
            r"exact: 1\.6323\n(.*: weight 1\.6323, running_var 1\.6323, "
            r"num_batches_tracked 1000\n){2}",
        ),
    ],
)
def test_example_script_prints_expected_output(name, expected_pattern, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    monkeypatch.setattr(sys, "argv", [name, "--steps", "60"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert re.search(expected_pattern, capsys.readouterr().out)


PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_code_blocks_print_commented_output(page, capsys):
    """A `print(...)  # text` line must print that text."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, str(page), "exec"), {})
    output = capsys.readouterr().out
    if "print(compare(" in code:  # whose times vary
        assert re.search(r"\nfuse .* ms.*Fused 2 of 2", output, re.DOTALL)
    else:
        assert output.splitlines() == re.findall(r"^ *print\(.*\)  # (.*)$", code, re.MULTILINE)


def test_benchmark_sweep_writes_json_and_plot(tmp_path):
    pytest.importorskip("matplotlib")
    arguments = [
        "sweep",
        "--count",
        "12",
        "--sizes",
        "1e3",
        "1e4",
        "--peers",
        "--out",
        str(tmp_path),
    ]
    assert "speedup over eager" in run_python("-m", "benchmarks", *arguments)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".png"]


def test_benchmark_norms_writes_json_and_plot(tmp_path):
    options = [
        "--device",
        "cpu",
        "--count",
        "8",
        "--sizes",
        "5e2",
        "1e4",
        "--peers",
        "float16",
        "--out",
    ]
    assert "speedup over float16" in run_python(
        "-m", "benchmarks", "norms", *options, str(tmp_path)
    )
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".png"]
