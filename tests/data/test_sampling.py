from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from data_modules import Augmentation, ReIDDataModule
from data_modules.batches import Shard, TrainingBatches
from data_modules.crops import Inputs, resample_indices
from data_modules.errors import InputError
from data_modules.negatives import density_bucket
from data_modules.pairs import MAIN_LIST, draw_pairs, read_pairs, same_identity, write_pairs
from data_modules.sampling import InBatchPairs, ListedPairs
from data_modules.store import open_table
from tests.reference.toys import toy_folder, toy_rows, write_rows


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return open_table(write_rows(tmp_path_factory.mktemp("t") / "t.parquet", toy_rows(120, 6, 200)))


def everything(table):
    return np.arange(len(table))


def many_pairs(sampler, draws=100):
    """(M, 2) table rows and their weights, over many batches of half the anchors."""
    rng, count = np.random.default_rng(0), len(sampler.anchors)
    found = [sampler.draw(rng.permutation(count)[: (count + 1) // 2], rng) for _ in range(draws)]
    return np.concatenate([d.rows[d.pairs] for d in found]), np.concatenate(
        [d.weights for d in found]
    ) / draws


def samplers(table):
    rows = everything(table)
    return {
        "density": ListedPairs(table, rows, 3, True),
        "uniform": ListedPairs(table, rows, 3, False),
        "in_batch": InBatchPairs(table, rows, 3, 3, None),
        "in_batch_capped": InBatchPairs(table, rows, 3, 3, 4),
    }


@pytest.mark.parametrize("name", ["density", "uniform", "in_batch", "in_batch_capped"])
def test_half_positives_a_quarter_each_kind_of_negative_all_in_class(table, name):
    rows, weights = many_pairs(samplers(table)[name])
    same, false = same_identity(table, rows), table.identity[rows[:, 1]] < 0
    assert [weights[kind].sum() for kind in (same, false, ~same & ~false)] == pytest.approx(
        [0.5, 0.25, 0.25], abs=0.02
    )
    assert (rows[:, 0] != rows[:, 1]).all() and (table.identity[rows[:, 0]] >= 0).all()
    assert (table.category[rows[:, 0]] == table.category[rows[:, 1]]).all()


def best_accuracy_from_counts(table, rows, weights):
    """The best rule on the two density buckets, fitted on the first half and scored on the second."""
    low, high = np.sort(density_bucket(table.point_counts[rows]), axis=1).T
    cell, same, half = low * 32 + high, same_identity(table, rows), len(rows) // 2
    says_same = np.bincount(cell[:half], (weights * (2 * same - 1))[:half], 1024) > 0
    return np.average(says_same[cell[half:]] == same[half:], weights=weights[half:])


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("density", 0.46, 0.54),
        ("in_batch", 0.46, 0.55),
        ("in_batch_capped", 0.46, 0.55),
        ("uniform", 0.65, 1),
    ],
)
def test_point_count_alone_predicts_nothing_unless_sampling_is_uniform(table, name, low, high):
    assert low < best_accuracy_from_counts(table, *many_pairs(samplers(table)[name])) < high


def test_point_count_alone_predicts_nothing_on_real_lidar(real_data):
    table = open_table(real_data / "kitti-reid/train.parquet")
    assert best_accuracy_from_counts(table, *many_pairs(samplers(table)["density"], 60)) < 0.53


def test_negatives_follow_algorithm_one_written_as_a_loop(tmp_path):
    table = open_table(write_rows(tmp_path / "t.parquet", toy_rows(8, 4, 8, categories=("car",))))
    bucket = [int(np.log2(count)) for count in table.point_counts]
    owner = [code if code >= 0 else -1 - row for row, code in enumerate(table.identity)]
    expected, own = np.zeros(len(table)), [row for row in range(len(table)) if owner[row] == 0]
    for false in (False, True):
        pools = {
            b: {o for o, c in zip(owner, bucket, strict=True) if c == b and (o < 0) == false}
            for b in range(20)
        }
        qualified = [b for b, pool in pools.items() if len(pool) >= 2]
        for row in own:
            chosen = max([b for b in qualified if b <= bucket[row]], default=min(qualified))
            for other in pools[chosen] - {0}:
                cell = [r for r in range(len(table)) if owner[r] == other and bucket[r] == chosen]
                expected[cell] += 0.5 / len(own) / len(pools[chosen] - {0}) / len(cell)
    rows = (
        samplers(table)["density"].draw(np.zeros(80_000, int), np.random.default_rng(0)).rows.reshape(-1, 2)
    )
    negatives = rows[~same_identity(table, rows), 1]
    np.testing.assert_allclose(
        np.bincount(negatives, minlength=len(table)) / len(negatives), expected, atol=0.008
    )
    positives = Counter(map(tuple, rows[same_identity(table, rows)]))
    assert len(positives) == 12 and max(positives.values()) < 1.12 * min(positives.values())


@given(
    identities=st.integers(2, 7), false=st.integers(0, 3), classes=st.integers(1, 4), seed=st.integers(0, 9)
)
def test_scarce_data_still_gives_both_labels(identities, false, classes, seed, tmp_path_factory):
    rows = toy_rows(identities, 3, false, categories="abcd"[:classes], seed=seed)
    table = open_table(write_rows(tmp_path_factory.mktemp("t") / "t.parquet", rows))
    for sampler in [*samplers(table).values(), InBatchPairs(table, everything(table), 3, 5, None)]:
        rows, weights = many_pairs(sampler, 30)
        assert weights.sum() == pytest.approx(1) and 0.15 < weights[same_identity(table, rows)].sum() < 0.85
    pairs = draw_pairs(table, everything(table), 3)[MAIN_LIST]
    assert (same_identity(table, pairs.rows) == pairs.same).all()


def test_scarce_data_says_what_was_done(tmp_path):
    data = ReIDDataModule(toy_folder(tmp_path, identities=21, false=0, categories=("car",) * 20 + ("tram",)))
    data.get_training_set()
    assert data.notes == [
        "Too few false positives in car: all negatives are other identities.",
        "Too few comparable identities in tram: negatives come from all classes.",
    ]


def test_evaluation_lists_follow_the_protocol(table, tmp_path):
    lists = draw_pairs(table, everything(table), 3)
    rows = lists[MAIN_LIST].rows
    positives, negatives = rows[::2], rows[1::2]
    assert len(np.unique(positives, axis=0)) == len(positives) == 120 * 10
    assert (np.diff(table.numbers("timestamp_s")[positives]) > 0).all()
    assert (positives[:, 0] == negatives[:, 0]).all() and not same_identity(table, negatives).any()
    assert (table.category[positives] == table.category[negatives]).all()
    assert np.mean(np.equal(*density_bucket(table.point_counts[[positives[:, 1], negatives[:, 1]]]))) > 0.99
    assert np.mean(table.identity[negatives[:, 1]] < 0) == pytest.approx(0.5, abs=0.05)
    assert np.equal(*table.scene[lists["same_scene"].rows].T).all()
    write_pairs(tmp_path, "val", lists, table)
    again = draw_pairs(table, everything(table), 3)[MAIN_LIST]
    np.testing.assert_array_equal(read_pairs(tmp_path / "val_pairs.csv", table).rows, again.rows)


@pytest.mark.parametrize(
    ("line", "message"),
    [("1000,4,0", "line 2.*no observation 4"), ("1000,1003,0", "contradicts"), ("", "no pairs")],
)
def test_a_bad_pair_list_is_refused(table, line, message, tmp_path):
    (tmp_path / "p.csv").write_text(f"a,b,same\n{line}\n")
    with pytest.raises(InputError, match=message):
        read_pairs(tmp_path / "p.csv", table)


@given(
    counts=st.lists(st.integers(1, 400), min_size=1, max_size=8),
    size=st.integers(1, 130),
    fixed=st.booleans(),
)
def test_resampling(counts, size, fixed):
    counts, rng = np.array(counts), None if fixed else np.random.default_rng(0)
    for mode in ("replace", "distinct"):
        index = resample_indices(counts, size, mode, rng)
        assert ((index >= 0) & (index < counts[:, None])).all()
        for row, count in zip(index, counts, strict=True):
            if mode == "distinct" or count == size:
                assert len(set(row[:count])) == len(set(row)) == min(count, size)
            if fixed:
                np.testing.assert_array_equal(row, resample_indices(np.array([count]), size, mode, None)[0])


def test_a_cloud_of_the_exact_size_is_shuffled_in_training_only():
    assert resample_indices(np.array([128]), 128, "replace", None)[0].tolist() == list(range(128))
    assert resample_indices(np.array([128]), 128, "replace", np.random.default_rng(0))[0].tolist() != list(
        range(128)
    )


def test_an_epoch_visits_each_anchor_once_and_the_next_one_differs(table):
    batches = TrainingBatches(samplers(table)["density"], Inputs(16), 32, 0, Shard())
    first, second = (
        torch.cat([batches[4 * e + i].identity[::2] for i in range(len(batches))]) for e in (0, 1)
    )
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(120))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("name", ["density", "in_batch"])
def test_ranks_split_the_step_that_one_process_would_take(table, name):
    def weights(share):
        batch = TrainingBatches(samplers(table)[name], Inputs(16), 7, 0, share)[3]
        pairs = zip(batch.used[batch.pairs].tolist(), batch.weights.tolist(), strict=True)
        return {tuple(pair): weight / share.world_size for pair, weight in pairs if weight}

    parts = [weights(Shard(rank, 3)) for rank in range(3)]
    assert sum(map(len, parts)) == len(weights(Shard()))
    assert parts[0] | parts[1] | parts[2] == pytest.approx(weights(Shard()))


def test_augmentation_stretches_an_objects_crops_alike_and_invents_no_points(table):
    inputs = Inputs(32, "distinct", intensity=True)
    batch = TrainingBatches(samplers(table)["in_batch"], inputs, 8, 0, Shard())[0]
    stretched = Augmentation(scale=0.3)(batch, inputs).crops.points
    factors = (stretched[..., :3].abs().amax(1) / batch.crops.points[..., :3].abs().amax(1))[:24].view(
        8, 3, 3
    )
    torch.testing.assert_close(factors[:, 1:], factors[:, :2])
    assert factors[:, 0].std(0).min() > 0.1
    cut = Augmentation(thin=0.5, occlude=0.5)(batch, inputs).crops
    assert (cut.counts <= batch.crops.counts).all() and (cut.counts < batch.crops.counts).float().mean() > 0.3
    for after, before in zip(cut.points.tolist(), batch.crops.points.tolist(), strict=True):
        assert set(map(tuple, after)) <= set(map(tuple, before))


def test_held_out_identities_and_folds_are_never_trained_on(tmp_path):
    data = ReIDDataModule(toy_folder(tmp_path, identities=60), calibration_share=0.25, fold=1)
    sampler, calibration = data.get_training_set()
    rows = many_pairs(sampler, 20)[0]
    trained, held, judged = (
        set(sampler.table.identity[r].flat) - {-1} for r in (rows, calibration.rows, data.evaluation.rows)
    )
    assert len(trained | held | judged) == len(trained) + len(held) + len(judged) == 60 and len(judged) == 20


def test_a_sample_of_the_evaluation_pairs_keeps_the_labels_even(tmp_path):
    root = toy_folder(tmp_path)
    for size in (2, 10, 30, 100):
        pairs = ReIDDataModule(root, evaluation_pairs=size).evaluation.lists[""]
        assert (len(pairs.same), pairs.same.sum()) == (size, size // 2)


def test_a_drive_that_is_in_both_splits_under_another_name_is_refused(tmp_path):
    write_rows(tmp_path / "train.parquet", toy_rows())
    write_rows(tmp_path / "val.parquet", toy_rows(scene="renamed"))
    with pytest.raises(InputError, match="crops are in both"):
        ReIDDataModule(tmp_path).setup("fit")


def test_a_single_drive_is_divided_by_object_only_if_the_user_allows_it(tmp_path):
    write_rows(tmp_path / "train.parquet", [row | {"scene": "drive"} for row in toy_rows(identities=30)])
    for options in ({}, {"fold": 0}):
        with pytest.raises(InputError, match=r"fold 0 --data\.allow_shared_scenes true"):
            ReIDDataModule(tmp_path, **options).setup()
    evaluated = []
    for fold in range(3):
        (data := ReIDDataModule(tmp_path, fold=fold, allow_shared_scenes=True)).setup()
        identity, rng = data.evaluation.table.identity, np.random.default_rng(0)
        trained = np.concatenate(
            [data.get_training_set().sampler.draw(np.arange(20), rng).rows for _ in range(50)]
        )
        held_out = set(identity[data.evaluation.rows.ravel()]) - {-1}
        assert not held_out & set(identity[trained]) and not np.isin(trained, data.evaluation.rows).any()
        evaluated += held_out
    assert sorted(evaluated) == list(range(30))
