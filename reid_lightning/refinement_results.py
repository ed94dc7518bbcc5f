"""What a refiner did to a table's detections: metrics, a row for each detection, and a picture."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from data_modules.files import atomic_path
from data_modules.proposals import paired_iou, stored_boxes
from data_modules.store import Observations
from reid_lightning.models import box_coding

ROWS = "refinement.parquet"
PICTURE = "refinement.png"


def compute_iou_metrics(prefix: str, before: np.ndarray, after: np.ndarray) -> dict[str, float]:
    """From each detection's IoU with its true box, before and after refinement."""
    means = {"iou_before": float(before.mean()), "iou_after": float(after.mean())}
    means["iou_gain"] = means["iou_after"] - means["iou_before"]
    return {f"{prefix}/{name}": value for name, value in means.items()}


class RefinementResults:
    """The N detections that have a true box. Boxes are (N, 7), each in its detection's box frame."""

    def __init__(self, split: str, table: Observations, rows: np.ndarray, outputs: np.ndarray) -> None:
        """`outputs` are the refiner's (len(rows), 8) codes and confidence, for `rows` of `table`."""
        self.split, self.table = split, table
        has_truth = ~np.isnan(table.numbers("true_box")[rows, 0])
        self.rows, self.confidence = rows[has_truth], outputs[has_truth, 7]
        self.boxes, self.truth = stored_boxes(table, self.rows)
        codes = torch.from_numpy(outputs[has_truth, :7]).double()
        self.refined = box_coding.decode(codes, torch.from_numpy(self.boxes)).numpy()
        self.before, self.after = paired_iou(self.boxes, self.truth), paired_iou(self.refined, self.truth)

    def by_category(self) -> dict[str, np.ndarray]:
        """An (N,) mask for each class, the commonest first."""
        codes = self.table.category[self.rows]
        present, counts = np.unique(codes, return_counts=True)
        return {self.table.category_names[c]: codes == c for c in present[np.argsort(-counts, kind="stable")]}

    def save(self, folder: Path) -> dict[str, float]:
        """Write the rows and the picture, and return all metrics."""
        from reid_lightning.refinement_picture import draw  # matplotlib is slow to import

        columns = {
            "observation_id": self.table.ids[self.rows],
            "category": np.array(self.table.category_names)[self.table.category[self.rows]],
            "iou_before": self.before,
            "iou_after": self.after,
            "confidence": self.confidence,
        }
        with atomic_path(folder / ROWS) as partial:
            pq.write_table(pa.table(columns), partial)
        draw(self, folder / PICTURE)
        metrics = compute_iou_metrics(self.split, self.before, self.after)
        for name, chosen in self.by_category().items():
            metrics |= compute_iou_metrics(
                f"{self.split}/class/{name}", self.before[chosen], self.after[chosen]
            )
        return metrics
