"""`reid sweep`."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from data_modules.errors import InputError
from reid_lightning import presets
from reid_lightning.commands import Parser

logger = logging.getLogger(__name__)

_SMOKE_DRAWS = 3


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = Parser(
        "sweep",
        "Train and compare several models. Run it again to go on. See docs/sweeps.md.",
        usage="reid sweep NAME_OR_YAML [--data.root DIR] [options] [reid fit overrides]",
        epilog="Any other option goes to `reid fit` in every trial, such as --trainer.max_epochs 10.",
    )
    add = parser.add_argument
    add("sweep", metavar="NAME_OR_YAML", help=f"A W&B sweep file, or: {', '.join(presets.shipped('sweep'))}.")
    add("--data.root", dest="root", metavar="DIR", help="The data folder. By default, simulated data.")
    add("--out", type=Path, metavar="DIR", help="By default under runs/, named after the sweep and the data.")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--smoke", action="store_true", help="Shrink every trial to a few steps on simulated data.")
    mode("--online", action="store_true", help="Hand the sweep to `wandb sweep` and `wandb agent`.")
    add("--dry-run", action="store_true", help="List the trials with an estimated cost, and train none.")
    add("--parallel", type=int, metavar="N", help="Trials at a time. By default one per core, or GPU group.")
    add("--gpus-per-trial", type=int, metavar="N", help="By default 1 where there are GPUs. 0 uses none.")
    options, overrides = argparse.ArgumentParser.parse_known_args(parser, argv)
    if (options.parallel is not None and options.parallel < 1) or (options.gpus_per_trial or 0) < 0:
        parser.error("Give a --parallel of at least 1, and a --gpus-per-trial of at least 0")
    if options.online and options.dry_run:
        parser.error(
            "--online has no effect with --dry-run, which estimates a local sweep. Remove one of them"
        )
    return options, overrides if options.root is None else [f"--data.root={options.root}", *overrides]


def main(argv: list[str]) -> None:
    options, overrides = _parse(argv)
    # Imported late, so that --help and a bad sweep file do not wait for torch.
    from reid_lightning.sweep.definition import HOSTED_METRIC_KEYS, parse_options, read_sweep

    sweep, fixed = read_sweep(options.sweep), parse_options(overrides)
    if sweep.method != "grid" and options.smoke:
        sweep = replace(sweep, size=min(sweep.size, _SMOKE_DRAWS))
    elif sweep.method != "grid" and sweep.content.get("run_cap") is None:
        logger.info(f"The sweep has no run_cap, so it ends after {sweep.size} trials.")
    hosted_keys = [key for key in sweep.content.get("metric") or () if key in HOSTED_METRIC_KEYS]
    if hosted_keys and not (options.online or options.dry_run or options.smoke):
        raise InputError(
            f"`metric.{hosted_keys[0]}` has no effect without --online. Remove it from the file."
        )

    from reid_lightning.sweep import study
    from reid_lightning.sweep.plan import Plan

    plan = Plan(sweep, fixed, options.smoke)
    out = options.out or Path(f"{plan.default_folder()}{'-online' * options.online}")
    action = study.preview if options.dry_run else study.hand_over if options.online else study.run
    action(plan, out.expanduser(), options.parallel, options.gpus_per_trial)
