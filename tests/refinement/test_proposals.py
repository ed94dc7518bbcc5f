import numpy as np
import pytest
import torch

from data_modules.batches import Shard
from data_modules.geometry import iou_3d
from data_modules.proposals import ProposalBatches, disturb, paired_iou, sample_cylinders
from data_modules.ragged import Ragged
from data_modules.store import open_table
from reid_lightning.models import CT3D, box_coding
from tests.reference.ct3d import cuboid_rows, random_boxes
from tests.reference.toys import write_rows

BOX = np.array([[1, 2, 0, 4, 3, 2, 0.3]])  # its cylinder has a radius of 1.2 * 2.5 m


def sample(cloud, size, rng=None):
    clouds = Ragged.from_counts(np.asarray(cloud, np.float32).reshape(-1, 4), [len(cloud)])
    return sample_cylinders(clouds, np.arange(1), BOX, size, rng)


@pytest.mark.parametrize("rng", [None, np.random.default_rng(0)])
def test_the_cylinder_has_a_sharp_edge_and_no_height_limit(rng):
    inside, outside = [[1 + 2.97, 2, 50, 0], [1, 2 - 2.97, -50, 0]], [[1 - 3.03, 2, 0, 0], [1, 5.03, 0, 0]]
    points, has_points = sample(outside + inside, 8, rng)
    assert has_points.all() and set(points[0, :, 2]) == {50, -50}
    assert not sample(outside, 8, rng)[1].any()


@pytest.mark.parametrize("count", [0, 1, 7, 8, 30])
def test_any_count_gives_distinct_points_and_finite_gradients(count):
    cloud = np.random.default_rng(0).uniform(-1, 1, (count, 4)) + np.array([1, 2, 0, 1])
    cloud[:1, :3] = BOX[:, :3]  # a point on a keypoint has no direction
    points, has_points = sample(cloud, 8)
    assert has_points[0] == (count > 0)
    assert len(np.unique(points[0], axis=0)) == np.clip(count, 1, 8)
    network = CT3D(points=8, dim=16, layers=1)
    outputs = torch.column_stack(network(torch.from_numpy(points), torch.from_numpy(BOX).float()))
    outputs.sum().backward()
    assert outputs.isfinite().all() and all(part.grad.isfinite().all() for part in network.parameters())


@pytest.mark.parametrize("count", [16, 80])
def test_evaluation_takes_a_point_from_every_stretch_of_the_scan(count):
    cloud = np.tile([1.0, 2, 0, 0], (count, 1))
    cloud[:, 2] = np.arange(count) * 8 // count
    assert sorted(sample(cloud, 8)[0][0, :, 2]) == list(range(8))


def test_a_lower_spread_gives_tighter_proposals():
    truth = random_boxes(np.random.default_rng(0), 200)
    loose, tight = (paired_iou(disturb(truth, s, np.random.default_rng(1)), truth).mean() for s in (1, 0.3))
    assert 0.6 < loose < tight - 0.1


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return open_table(write_rows(tmp_path_factory.mktemp("cuboids") / "train.parquet", cuboid_rows("s", 21)))


def batches(table, *share):
    return ProposalBatches(table, np.arange(21), 16, 21, 0, Shard(*share), 0.5, 1.0, 0.2, True)


def test_augmentation_keeps_points_on_their_true_box_and_the_iou_true(table):
    batch = batches(table)[0]
    local = box_coding.turn(batch.points[..., :3] - batch.truth[:, None, :3], -batch.truth[:, 6:])
    assert (local / batch.truth[:, None, 3:6]).abs().amax(-1).numpy() == pytest.approx(0.5, abs=1e-4)
    expected = iou_3d(batch.boxes.numpy(), batch.truth.numpy()).diagonal()
    assert batch.iou.numpy() == pytest.approx(expected, abs=1e-4)
    assert 0 < batch.boxes[:, 0].count_nonzero() < 21  # stored proposals lie at the origin, fresh ones do not


def test_ranks_split_one_batch_and_epochs_differ(table):
    whole, halves = batches(table)[0], [batches(table, rank, 2)[0] for rank in range(2)]
    assert torch.equal(torch.cat([half.points[half.real] for half in halves]), whole.points)
    assert not torch.equal(batches(table)[1].points, whole.points)
