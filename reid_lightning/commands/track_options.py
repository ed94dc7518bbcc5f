"""The options that `reid track` and `reid track-errors` share."""

import argparse
import math
from collections.abc import Iterable

from data_modules.errors import InputError
from data_modules.validation.scores import add_score_scale_argument

MOTION_OPTIONS = ("frame", "forward_yaw_rad")


def add_motion_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--frame",
        choices=("auto", "world", "sensor"),
        help="of the boxes: `world` (or a fixed sensor's), or a moving `sensor`'s (default: inferred)",
    )
    add(
        "--forward-yaw-rad",
        type=float,
        metavar="YAW",
        help="a moving sensor's direction of travel: 0 for +x, 1.571 for +y (default: inferred)",
    )


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add_motion_arguments(parser)
    add_score_scale_argument(parser)
    parser.add_argument(
        "--scan-duration-s",
        type=float,
        metavar="S",
        help="the longest time between rows of one scan; 0 makes each timestamp a scan (default: inferred)",
    )


def parse_motion_options(options: argparse.Namespace) -> tuple[bool | None, float | None]:
    """`moving_sensor` and `forward_yaw_rad`. None is to be inferred."""
    if options.frame == "world":
        reject_options(options, ["forward_yaw_rad"], "with `--frame world`")
    if not abs(options.forward_yaw_rad or 0) <= 2 * math.pi:
        raise InputError(f"`--forward-yaw-rad` must be from -2 pi to 2 pi, got {options.forward_yaw_rad}.")
    return {"world": False, "sensor": True}.get(options.frame), options.forward_yaw_rad


def reject_options(options: argparse.Namespace, names: Iterable[str], condition: str) -> None:
    """Raise `InputError` if one of the options was given. `condition` completes "has no effect"."""
    for name in names:
        if getattr(options, name, None) not in (None, "auto"):
            raise InputError(f"`--{name.replace('_', '-')}` has no effect {condition}. Omit it.")
