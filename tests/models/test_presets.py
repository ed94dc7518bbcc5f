import numpy as np
import pytest
import torch

from data_modules import open_table
from data_modules.crops import gather_crops
from reid_lightning import Matcher, checkpoint, presets
from reid_lightning.training.inheritance import expand_configs
from tests.reference.toys import toy_folder
from tests.reference.training import observations, ready, shrunk

MATCHERS = [
    name for name in presets.shipped("preset") if "Refinement" not in str(expand_configs(["-c", name]))
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return toy_folder(tmp_path_factory.mktemp("toy"), identities=20, images=True)


def overfit(task, batch):
    """The main loss at each step, until it is a quarter of the first."""
    trained = [value for value in task.parameters() if value.requires_grad]
    optimiser, found = torch.optim.Adam(trained, min(10 * task.lr, 1e-3), fused=True), []
    while len(found) < 400 and (not found or found[-1] > found[0] / 4):
        losses = task.losses(batch)
        terms = ["match"] if "match" in losses else ["metric", "generator", "classifier"]
        optimiser.zero_grad()
        sum(losses[name] for name in terms if name in losses).backward()
        assert all(value.grad is not None for value in trained), "DDP would wait for a gradient"
        optimiser.step()
        found.append(losses[terms[0]].item())
    return found


@pytest.mark.parametrize("preset", MATCHERS)
def test_a_preset_overfits_a_batch_and_survives_saving(preset, root, tmp_path):
    options = shrunk(preset, batch_size=4, pretrained=False, image_px=16, points=32, views=2)
    task, batches = ready(preset, root, *options, "--data.calibration_share=0.2")
    batch = next(
        batch for batch in map(batches.__getitem__, range(50)) if 0.3 < batch.weights @ batch.same < 0.7
    )
    losses = overfit(task, batch)
    assert losses[-1] < losses[0] / 4

    network, table = task.network.eval(), open_table(root / "val.parquet")
    checkpoint.save_network(tmp_path / "model.ckpt", network)
    matcher = Matcher.load(tmp_path / "model.ckpt")
    (tmp_path / "model.ckpt").unlink()  # up to 350 MB
    clouds, images = observations(root / "val.parquet", 8)
    encodings = matcher.encode(clouds, images)
    logits = matcher.score(encodings[:4], encodings[4:]).diagonal()
    with torch.no_grad():
        expected = network(
            *(gather_crops(table, rows, network.inputs) for rows in np.arange(8).reshape(2, 4))
        )
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=1e-4)
    assert np.ptp(logits) > 1e-3
