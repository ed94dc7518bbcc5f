"""Image ReID with no training: how strongly a correlation filter from one crop responds to the other."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from tqdm import tqdm

from data_modules.errors import InputError
from data_modules.files import exclusive, require_unused, write_json, write_text
from data_modules.images import read_image
from data_modules.pairs import MAIN_LIST
from data_modules.reid_module import ReIDDataModule
from data_modules.store import Observations
from reid_lightning import run_folder
from reid_lightning.metrics import fit_logistic
from reid_lightning.predictions import save_predictions
from reid_lightning.tracking.kcf_patches import as_rgb
from reid_lightning.tracking.kcf_settings import KCFSettings

# A stored crop has no surroundings.
DEFAULT_SETTINGS = KCFSettings(colour_weight=3, patch_px=32, context=1, sigma=0.1)
_PAIRS_AT_ONCE = 512
_CALIBRATION_PAIRS = 4096


def kcf_similarity(
    table: Observations, rows: np.ndarray, settings: KCFSettings = DEFAULT_SETTINGS
) -> np.ndarray:
    """(M,) for (M, 2) table rows: the log peak response, averaged over both ways. Higher is more alike."""
    table.require(["image"], "the KCF baseline")
    correlator, scores = settings.correlator, np.empty(len(rows))

    def spectrum(row: int) -> np.ndarray:
        if (image := read_image(table, row)) is None:
            raise InputError(
                f"Observation {table.ids[row]} of {table.table} has no image. List only pairs with images."
            )
        return settings.spectra(as_rgb(np.asarray(image)), np.array([0.0, 0.0, *image.size]))

    for start in tqdm(range(0, len(rows), _PAIRS_AT_ONCE), "Correlating", unit="block", delay=2):
        block = slice(start, start + _PAIRS_AT_ONCE)
        distinct, places = np.unique(rows[block].ravel(), return_inverse=True)
        spectra, pairs = np.stack([spectrum(row) for row in distinct]), places.reshape(-1, 2)
        responses = correlator.respond(
            correlator.train(spectra)[pairs], spectra[pairs], spectra[pairs[:, ::-1]]
        )
        scores[block] = np.log(responses.max((2, 3)).clip(1e-30)).mean(1)
    return scores


def kcf_baseline(
    root: Path | str | None, out: Path | str, settings: KCFSettings = DEFAULT_SETTINGS, **data_options: Any
) -> dict[str, float]:
    """Evaluate `kcf_similarity` as `reid test` does a model, and return the metrics.

    Only the logit's scale and threshold are fitted, on pairs of the training split.

    Args:
        root: A data folder with images, or None for the built-in simulated one.
        out: A new folder. It becomes a run folder, which `reid report` reads.
        data_options: Those of `ReIDDataModule`, such as `allow_shared_scenes=True`.
    """
    out = Path(out)
    require_unused(out)
    data = ReIDDataModule(None if root is None else Path(root), **data_options)
    if data.fold is not None:
        raise InputError("The KCF baseline has no folds. Leave out `fold`.")
    evaluation = data.evaluation
    training = ReIDDataModule(
        data.folder(),
        val_split=data.train_split,
        min_points=data.min_points,
        min_observations=data.min_observations,
    ).evaluation.sample(_CALIBRATION_PAIRS)
    data.check_disjoint(training.table, evaluation.table)
    pairs = training.lists[MAIN_LIST]
    scale, shift = fit_logistic(kcf_similarity(training.table, pairs.rows, settings), pairs.same)
    logits = scale * kcf_similarity(evaluation.table, evaluation.rows, settings) + shift

    with exclusive(out):
        require_unused(out)
        config = {"kcf": asdict(settings), "calibration": {"scale": scale, "shift": shift}}
        write_text(out / run_folder.CONFIG, yaml.safe_dump(config, sort_keys=False))
        metrics = save_predictions(out, evaluation, evaluation.by_list(logits))
        facts = {"kind": "matcher", "preset": "kcf", "notes": data.notes, **data.summary()}
        run_folder.write_facts(out, facts | {"trained_on_simulated": training.table.simulated})
        write_json(out / run_folder.METRICS, metrics)
    return metrics
