"""`reid export`."""

import sys
from importlib.util import find_spec
from pathlib import Path

from data_modules.errors import InputError, missing_extra
from data_modules.files import exclusive, require_unused
from reid_lightning.commands import Parser


def main(argv: list[str]) -> None:
    parser = Parser("export", "Write a checkpoint's encoder and head as ONNX, checked against PyTorch.")
    parser.add_argument("checkpoint", type=Path, help="such as RUN/last.ckpt")
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder")
    options = parser.parse_args(argv)
    if sys.version_info >= (3, 15) and not find_spec("onnxruntime"):  # the `onnx` extra omits it there
        raise InputError(
            "Exporting needs onnxruntime, which has no build for Python 3.15 or later. Use Python 3.14: run "
            "`make install PYTHON=python3.14` in a checkout, or install the `onnx` extra with that Python."
        )
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("Exporting", "onnx")
    require_unused(options.out)

    from reid_lightning import Matcher, export  # these load torch, which a mistake above need not wait for

    network = Matcher.load(options.checkpoint).network
    print("Tracing and checking the model...", flush=True)
    with exclusive(options.out):
        error = export.export(network, options.out)
    print(f"Wrote {export.ENCODER} and {export.HEAD} to {options.out}. Logits agree to {error:.0e}.")
