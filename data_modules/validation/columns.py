"""Alternative column names, for observation tables and CSV files alike."""

import re
from collections.abc import Iterable

# Canonical name -> aliases in order of preference. Without these, an optional column would be ignored.
COLUMN_ALIASES: dict[str, tuple[str, ...]] = {
    "score": (
        *("detection_score", "det_score", "confidence", "conf", "confidence_score", "conf_score"),
        *("detection_confidence", "det_conf", "tracking_score", "pred_score", "box_score", "class_score"),
        *("cls_score", "scores", "pred_scores", "scores_3d", "probability", "prob"),
    ),
    "category": (
        *("class", "class_name", "category_name", "detection_name", "tracking_name", "detection_class"),
        *("object_class", "obj_class", "object_type", "obj_type", "label_name", "label_class", "cls"),
        *("cls_name", "pred_class", "classification", "label", "type", "name", "class_id", "category_id"),
        *("label_id", "cls_id", "pred_label", "categories", "classes", "labels", "pred_labels", "labels_3d"),
    ),
    "track_id": ("trackid", "track", "tracking_id", "instance_id", "object_id", "obj_id", "track_uuid"),
}


def find_columns(canonical_name: str, column_names: Iterable[str]) -> list[str]:
    """The `column_names` that mean `canonical_name`, in order of preference.

    Letter case and word separators are ignored, so `Detection Score` and `detectionScore` both match.
    """
    keys = [_normalize_name(name) for name in (canonical_name, *COLUMN_ALIASES.get(canonical_name, ()))]
    matches = [name for name in column_names if _normalize_name(name) in keys]
    return sorted(matches, key=lambda name: keys.index(_normalize_name(name)))


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
