"""Point pair batches, against a per-item loader over one file per observation.

Both loaders draw the paper's Algorithm 1 pairs from the same 20,000 observations of random points, and
resample each crop to 128 points. Each runs in a DataLoader on one core, with no workers. The baseline reads
from a warm page cache and holds its index in memory, which is its best case. The figure is the best of
15 passes of four epochs, which take turns; an epoch is one batch of 800 pairs.
"""

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.synthetic import scratch_folder, write_random_table
from benchmarks.timing import best_seconds, show_ratio
from data_modules.batches import Shard, TrainingBatches
from data_modules.crops import Inputs
from data_modules.loader import BatchLoader
from data_modules.records import DatasetMetadata, InputSpec
from data_modules.sampling import ListedPairs
from data_modules.store import open_table
from tests.reference.per_item_pairs import PerItemPairs

POINTS, EPOCHS = 128, 4


def seconds_per_epoch(loader: DataLoader) -> float:
    def epochs() -> None:
        for _ in range(EPOCHS):
            for _ in loader:
                pass

    return best_seconds(epochs, 3) / EPOCHS


def main() -> None:
    torch.set_num_threads(1)
    with scratch_folder() as folder:
        table = open_table(write_random_table(folder / "train", 20_000))
        items = PerItemPairs(table, folder / "objects", POINTS)
        sampler = ListedPairs(table, np.arange(len(table)), min_observations=3, match_density=True)
        batches = TrainingBatches(sampler, Inputs(POINTS), len(items), seed=0, shard=Shard())
        metadata = DatasetMetadata("train", table, batches.inputs)
        ours = BatchLoader(lambda *_: (batches, metadata), InputSpec(batches.inputs), True, num_workers=0)
        theirs = DataLoader(items, len(items), shuffle=True)
        assert len(next(iter(ours)).pairs) == len(next(iter(theirs))[0])
        ours_s, theirs_s = np.min([[seconds_per_epoch(ours), seconds_per_epoch(theirs)] for _ in range(5)], 0)
    show_ratio(f"A batch of {len(items)} point pairs", ours_s, theirs_s, "a per-item loader over files", 20)


if __name__ == "__main__":
    main()
