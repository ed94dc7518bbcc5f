import os
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu_check import report


def make(arguments):
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=hidden, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails():
    result = make("")
    assert result.returncode and "There is no GPU" in result.stderr and not result.stdout


def test_the_small_mode_runs_each_kind_of_check():
    result = make("--device cpu --presets fusion ct3d")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "checks no GPU" in result.stdout and result.stdout.count("\nok ") == 10


def test_a_failing_check_takes_one_line(capsys):
    assert not report("sums", int, "two\nlines")
    assert capsys.readouterr().out.count("\n") == 1
