"""Both backends' tilings, simulated thread by thread on the host."""

import subprocess

from kernel_build import host
from tests.support.processes import ROOT


def test_every_tiling_covers_each_element_once(tmp_path, request):
    sources = [ROOT / "tests/kernels/native/check_tilings.cpp", ROOT / "csrc/cuda/map/tiling.cpp"]
    subprocess.check_call([*host.get_compile_command([]), *sources, "-o", tmp_path / "check"])
    case_count = 10 * request.config.getoption("--cases")
    process = subprocess.run([tmp_path / "check", str(case_count)], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    strategies = [line.partition(":")[0] for line in process.stdout.splitlines()]
    assert strategies == ["cpu 0", "cpu 1", "cuda 0", "cuda 1", "cuda 2", "cuda 3"]
