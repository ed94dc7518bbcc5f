"""Run `reid prepare` and read what it wrote."""

import pandas as pd

from reid_lightning.cli import run


def prepare_and_read(source, root, out, *options):
    """A DataFrame for each split."""
    run(["prepare", source, str(root), "--out", str(out), "--workers", "1", *map(str, options)])
    files = sorted(out.glob("[!.]*/*.parquet"))
    return {
        split: pd.concat(
            [pd.read_parquet(file) for file in files if file.parent.name == split], ignore_index=True
        )
        for split in {file.parent.name for file in files}
    }
