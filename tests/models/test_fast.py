import numpy as np
import pytest
import torch

from data_modules.augmentation import Augmentation
from data_modules.crops import Inputs
from data_modules.records import InputSpec
from data_modules.reid_module import ReIDDataModule
from reid_lightning.losses.auxiliary import CONTRAST_SCALE, contrastive
from reid_lightning.models import CommitteeHead, Features, SymmetricMLP
from reid_lightning.models.fast import describe_clouds
from tests.reference.toys import toy_folder


def test_statistics_equal_numpys():
    points = np.random.default_rng(0).random((101, 4))
    found = describe_clouds(torch.tensor(points[None]), torch.tensor([500.0]))[0][0].numpy()
    low, high = points.min(0), points.max(0)
    inner = np.quantile(points, [0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95], axis=0)
    expected = [
        low[:3],
        high[:3],
        points.mean(0),
        np.log(points.std(0)),
        np.corrcoef(points.T)[np.tril_indices(4, -1)],
        np.log(high - low + 0.05),
        (inner[:, :3] - [*(low + high)[:2] / 2, high[2]]).T.ravel(),
        np.sqrt([low[3], *inner[:, 3], high[3]]),
        [np.log(500)],
    ]
    np.testing.assert_allclose(found, np.concatenate(expected), atol=1e-4)


def test_a_committee_averages_what_each_member_says_alone():
    torch.manual_seed(0)
    committee, single, tokens = (
        CommitteeHead(8, temperature=2.0, margin=0.5),
        SymmetricMLP(8),
        torch.randn(2, 5, 3, 8),
    )
    single.load_state_dict(committee.state_dict())
    alone = [single(*(single.prepare(Features.of(side[:, [k]])) for side in tokens)) for k in range(3)]
    states = [committee.prepare(Features.of(side)) for side in tokens]
    torch.testing.assert_close(committee.votes(*states), torch.stack(alone, 1))
    torch.testing.assert_close(committee(*states), sum(alone) / 3 / 2 - 0.5)


def test_the_contrastive_loss_equals_a_loop():
    tokens, group = torch.randn(6, 2, 5, generator=torch.Generator().manual_seed(0)), [0, 0, 0, 1, 1, 2]
    terms = []
    for place in tokens.unbind(1):
        for i in range(6):
            odds = {
                j: (CONTRAST_SCALE * torch.cosine_similarity(place[i], place[j], 0)).exp()
                for j in range(6)
                if j != i
            }
            terms += [-(odds[j] / sum(odds.values())).log() for j in odds if group[j] == group[i]]
    torch.testing.assert_close(contrastive(tokens, torch.tensor(group)), sum(terms) / len(terms))
    assert contrastive(tokens, torch.arange(6)) == 0


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    data = ReIDDataModule(toy_folder(tmp_path_factory.mktemp("toys")), sampler="in_batch", views=4)
    data.set_input_spec(InputSpec(Inputs(256, "distinct", intensity=True, training_points=48)))
    return next(iter(data.train_dataloader()))


def test_an_objects_views_are_mirrored_and_stretched_alike(batch):
    changed = Augmentation(mirror=True, scale=0.2)(batch, Inputs(256, "distinct")).crops.points
    assert changed.shape[1] == 48
    factors = (changed / batch.crops.points)[: batch.anchored, 0, :3].unflatten(0, (-1, 4))
    torch.testing.assert_close(factors, factors[:, :1].expand_as(factors))
    assert set(factors[:, 0, 1].sign().tolist()) == {-1, 1}
    assert factors[:, 0, 0].std() > 0.05


def test_thinning_keeps_only_real_points_and_counts_them(batch):
    crops = Augmentation(thin=0.7, occlude=0.7)(batch, Inputs(256, "distinct")).crops
    assert (crops.counts < batch.crops.counts).float().mean() > 0.5
    for before, after, count, was in zip(
        batch.crops.points, crops.points, crops.counts, batch.crops.counts, strict=True
    ):
        kept = set(map(tuple, after.tolist()))
        assert kept <= set(map(tuple, before.tolist()))
        assert was > 48 or len(kept) == round(float(count))


def test_fading_ends_with_untouched_points(batch):
    augmentation = Augmentation(scale=0.2, jitter_m=0.1, thin=0.5, fade=0.5)
    assert (augmentation.at(0.5).scale, augmentation.at(0.75).scale) == (0.2, 0.1)
    assert torch.equal(augmentation.at(1)(batch, Inputs(256, "distinct")).crops.points, batch.crops.points)
