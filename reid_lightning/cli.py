"""The `reid` command. Each subcommand is a module of `commands`, imported only when it runs."""

import argparse
import gc
import importlib
import logging
import sys
from collections.abc import Sequence

from data_modules.errors import InputError, unknown_name

COMMANDS = {
    "simulate": "make a simulated data folder",
    "prepare": "turn nuScenes, Waymo, KITTI or your own logs into a data folder",
    "inspect": "check a data folder or table, and draw it",
    "fit": "train a model",
    "test": "evaluate a checkpoint",
    "sweep": "train and compare several models",
    "report": "write the report of a run or sweep",
    "score": "score listed pairs with a checkpoint",
    "track": "follow the objects of a table, or of a data set with detections",
    "track-errors": "score a checkpoint on trackers' splits and merges",
    "export": "write a checkpoint as ONNX",
    "convert-checkpoint": "import the paper's released point weights",
}


def run(argv: Sequence[str]) -> None:
    """Run one command line. Bad input raises `InputError`."""
    listing = "\n".join(f"  {name:20}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="reid",
        usage="reid COMMAND [options]",
        description="Object re-identification from LiDAR and cameras.",
        epilog=f"commands:\n{listing}\n\n`reid COMMAND --help` gives a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if list(argv) == ["--version"]:
        from importlib.metadata import version  # slow to import

        return print(f"reid-lightning {version('reid-lightning')}")
    parser.add_argument("command", help=argparse.SUPPRESS)
    command = parser.parse_args(["--help"] if list(argv[:1]) in ([], ["help"]) else argv[:1]).command
    if command not in COMMANDS:
        raise unknown_name("command", command, COMMANDS)
    importlib.import_module(f"reid_lightning.commands.{command.replace('-', '_')}").main(list(argv[1:]))


def main() -> None:
    gc.set_threshold(200_000)  # importing torch makes a million objects, and scanning them takes seconds
    logging.raiseExceptions = False  # on a full disk, W&B's own log would print a traceback for each line
    for package in ("data_modules", "reid_lightning"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.StreamHandler())
        logger.propagate = False
    try:
        run(sys.argv[1:])
        if "triton" not in sys.modules:  # its bindings report every frozen object as a leak
            gc.freeze()  # spares the last scan, at exit
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        from data_modules.files import explain_os_error  # --help need not wait for it

        sys.exit(f"error: {explain_os_error(error)}")
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to go on.", file=sys.stderr)
        sys.exit(130)
