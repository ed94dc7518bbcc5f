"""An option of `reid simulate` that would have no effect is an error."""

import pytest

from data_modules.errors import InputError
from data_modules.manifest import read_manifest
from reid_lightning.cli import run


@pytest.mark.parametrize(
    ("options", "switch"),
    [
        ("--min-score=0 --no-detector", "--detector"),
        ("--min-iou=0.01 --no-detector", "--detector"),
        ("--overlap=3d --no-detector", "--detector"),
        ("--images --no-cameras", "--cameras"),
        ("--require-image --no-cameras", "--cameras"),
        ("--context-points=64", "--context"),
    ],
)
def test_unused_option_is_rejected(tmp_path, options, switch):
    with pytest.raises(InputError, match=f"has no effect without {switch}"):
        run(["simulate", f"--out={tmp_path}", *options.split()])
    assert not list(tmp_path.iterdir())


def test_effective_options_are_accepted(tmp_path):
    options = "--no-cameras --no-images --min-score=0.2 --context --context-points=8"
    sizes = "--train-scenes=1 --val-scenes=0 --frames-per-scene=1"
    run(["simulate", f"--out={tmp_path}", *options.split(), *sizes.split()])
    expected = {"images": False, "min_score": 0.2, "context_points": 8, "min_iou": 0.01}
    assert expected.items() <= read_manifest(tmp_path).made_by["extraction"].items()
