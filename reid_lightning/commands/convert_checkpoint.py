"""`reid convert-checkpoint`."""

import os
from pathlib import Path

from data_modules.errors import InputError
from reid_lightning.commands import Parser


def main(argv: list[str]) -> None:
    parser = Parser("convert-checkpoint", "Import point weights released with the paper.")
    parser.add_argument("weights", type=Path, help="the authors' .pth file")
    parser.add_argument("--config", required=True, help="the preset or YAML file of the same model")
    parser.add_argument(
        "--trained-on", required=True, choices=("nuscenes", "waymo"), help="decides their frame"
    )
    parser.add_argument("--out", type=Path, required=True, help="the checkpoint to write")
    options = parser.parse_args(argv)
    if os.path.lexists(options.out):
        raise InputError(f"{options.out} exists. Choose another --out.")

    from reid_lightning import checkpoint  # these load torch, which a mistake above need not wait for
    from reid_lightning.models.released import import_weights
    from reid_lightning.training.settings import FitSettings

    stored = checkpoint.read_tensors(options.weights)
    if checkpoint.HEADER in stored:
        raise InputError(f"{options.weights} is one of our checkpoints already. Use it as it is.")
    network = FitSettings(["--config", options.config]).model.network
    import_weights(
        network, stored.get("state_dict", stored), options.trained_on == "nuscenes", options.weights
    )
    checkpoint.save_network(options.out, network)
    print(f"Wrote {options.out}. It takes crops in our box frame: x forward, z up.")
