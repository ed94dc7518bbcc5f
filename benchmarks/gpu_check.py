"""Checks every preset on a GPU, with one line per check. It installs and downloads nothing."""

import argparse
import importlib.util
import io
import os
import sys
import tempfile
import time
import zipfile
from contextlib import redirect_stdout
from pathlib import Path

NEEDED = ["torch", "lightning", "timm", "numba", "pyarrow", "scipy", "matplotlib", "filelock"]
CARRIED = ["jsonargparse", "docstring_parser", "typeshed_client", "platformdirs"]
SHUT_OUT = ["wandb", "nuscenes"]  # timm would import wandb if it could


def isolate(scratch, wheels):
    """Keep caches in `scratch` and the network out, and read missing packages from the wheels."""
    for wheel in sorted(wheels.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "wheels")
    sys.path.append(str(scratch / "wheels"))
    sys.modules.update(dict.fromkeys(SHUT_OUT))
    os.environ.update(HF_HUB_OFFLINE="1", REID_CACHE=str(scratch / "cache"))


def require(packages, remedy):
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}, so nothing was checked. {remedy}")


def report(name, check, *arguments):
    """Print the check's line, and return whether it passed."""
    start = time.perf_counter()
    try:
        with redirect_stdout(io.StringIO()):
            passed, detail = True, check(*arguments)
    except Exception as error:
        passed, detail = False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    print(
        f"{'ok' if passed else 'FAILED':7}{name}: {detail} [{time.perf_counter() - start:.0f} s]", flush=True
    )
    return passed


def main(argv):
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the check, shrunk"
    )
    parser.add_argument("--presets", nargs="+", help="only these")
    parser.add_argument("--wheels", type=Path, default=Path(".wheels"), help="pure-Python wheels to read")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        isolate(Path(scratch), options.wheels)
        require(NEEDED, "Name another Python: make gpu-check PYTHON=.venv/bin/python")
        import torch

        if options.device == "cuda" and not torch.cuda.is_available():
            sys.exit(f"There is no GPU that torch {torch.__version__} can use, so nothing was checked.")
        require(CARRIED, "Run `make gpu-wheels` where there is a network, and bring .wheels along.")
        from benchmarks.gpu_checks import Checks

        where = (
            torch.cuda.get_device_name()
            if options.device == "cuda"
            else "the CPU, shrunk: this checks no GPU"
        )
        print(f"torch {torch.__version__} on {where}. Data is simulated, and weights are random.", flush=True)
        passed = [report(*check) for check in Checks(options.device, Path(scratch)).listed(options.presets)]
    print(f"{sum(passed)} of {len(passed)} checks passed.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main(sys.argv[1:])
