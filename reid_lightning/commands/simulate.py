"""`reid simulate`: make a simulated data folder."""

import argparse
from dataclasses import asdict

from data_modules.errors import InputError
from data_modules.prepare import prepare
from data_modules.simulator import DEFAULT_SETTINGS, SimulatorSource
from data_modules.simulator.source import BEAMS
from reid_lightning.commands import Parser
from reid_lightning.commands.prepare import (
    add_extraction_arguments,
    add_output_arguments,
    pop_refiner,
    pop_settings,
    summarise,
)

# Each extraction option that takes effect only with a switch turned on, and that switch.
_REQUIRED_SWITCHES = {
    "min_score": "detector",
    "overlap": "detector",
    "min_iou": "detector",
    "images": "cameras",
    "require_image": "cameras",
    "context_points": "context",
}


def _reject_unused_options(parser: Parser, argv: list[str]) -> None:
    # argparse applies no default to an attribute that exists, so None marks an option that was not given.
    given = vars(parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(_REQUIRED_SWITCHES))))
    for name, switch in _REQUIRED_SWITCHES.items():
        if given[name] is not None and given[name] is not False and not given[switch]:
            option = f"--{name.replace('_', '-')}"
            raise InputError(f"{option} has no effect without --{switch}. Remove it, or give --{switch}.")


def main(argv: list[str]) -> None:
    parser = Parser("simulate", "Make a simulated data folder.")
    add_output_arguments(parser)
    parser.set_defaults(**asdict(SimulatorSource()))
    add, default = parser.add_argument_group("simulation").add_argument, " (default: %(default)s)"
    switch = argparse.BooleanOptionalAction
    add("--train-scenes", type=int, metavar="N", help="scenes in train" + default)
    add("--val-scenes", type=int, metavar="N", help="scenes in val" + default)
    add("--frames-per-scene", type=int, metavar="N", help="scans in a scene" + default)
    add("--rate-hz", type=float, metavar="HZ", help="scans a second" + default)
    add("--beams", choices=BEAMS, help="the LiDAR; mixed alternates by scene" + default)
    add("--crowding", type=float, metavar="X", help="road users, as a multiple of the usual" + default)
    add("--seed", type=int, help="another seed gives other streets" + default)
    add("--cameras", action=switch, help="carry four cameras" + default)
    add("--detector", action=switch, help="crop a detector's boxes, not the true ones" + default)
    add_extraction_arguments(parser, DEFAULT_SETTINGS)
    _reject_unused_options(parser, argv)
    options = vars(parser.parse_args(argv))
    settings, refine = pop_settings(options), pop_refiner(options, options["detector"])
    run = {key: options.pop(key) for key in ("out", "workers", "shard")}
    summarise(prepare(SimulatorSource(**options), settings=settings, refine=refine, **run))
