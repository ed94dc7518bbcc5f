"""Small made-up tables, crops and networks."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from data_modules.crops import Crops


def toy_rows(
    identities=12, views=5, false=10, categories=("car", "pedestrian"), seed=0, scene="s", images=False
):
    """Rows as plain dictionaries. Each identity has its own size, colour and typical point count."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(identities + false):
        size, colour, density = rng.uniform(0.3, 2, 3), rng.integers(256, size=3), rng.uniform(2, 7)
        for view in range(views if number < identities else 1):
            points = rng.uniform(-1, 1, (int(2 ** (density + rng.uniform(-1, 1))), 3)) * size
            row = dict(zip("xyz", points.T.astype(np.float32).tolist(), strict=True))
            row |= {
                "observation_id": 1000 + 3 * len(rows),
                "intensity": rng.random(len(points), np.float32).tolist(),
                "track_id": str(number) if number < identities else None,
                "scene": f"{scene}{number % 3}",
                "category": categories[number % len(categories)],
                "timestamp_s": 0.5 * view,
            }
            if images:
                file = io.BytesIO()
                Image.new("RGB", (20, 12), tuple(colour.tolist())).save(file, "PNG")
                row["image"] = file.getvalue()
            rows.append(row)
    return rows


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def toy_folder(root, **options):
    write_rows(root / "train.parquet", toy_rows(**options))
    write_rows(root / "val.parquet", toy_rows(**options | {"seed": 1, "scene": "v"}))
    return root


def crops_of(xyz):
    """Crops from (B, N, 3) points, as they are."""
    count = len(xyz)
    return Crops(
        torch.cat([xyz, torch.zeros_like(xyz[..., :1])], -1),
        torch.full((count,), float(xyz.shape[1]), device=xyz.device),
        torch.zeros(count, 3, 0, 0, dtype=torch.uint8, device=xyz.device),
        torch.zeros(count, dtype=torch.bool, device=xyz.device),
    )


def disturb_norms(network):
    """Untrained norms do nothing, which would hide mistakes in folding them."""
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, torch.nn.BatchNorm1d | torch.nn.LayerNorm | torch.nn.GroupNorm):
                module.weight.normal_(0.7, 0.5)
                module.bias.normal_(0, 0.2)
            if isinstance(module, torch.nn.BatchNorm1d):
                module.running_mean.normal_(0, 0.2)
                module.running_var.uniform_(0.5, 1.5)
    return network
