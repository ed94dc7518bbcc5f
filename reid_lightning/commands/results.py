"""The lines that `reid fit` and `reid test` end with."""

from pathlib import Path

from reid_lightning import run_folder


def show_results(folder: Path, metrics: dict[str, float]) -> None:
    if not metrics:  # not the first rank
        return
    print("Results on simulated data:" if run_folder.read_facts(folder)["simulated"] else "Results:")
    for name, value in metrics.items():
        if name.count("/") == 1 or (name.count("/") == 2 and name.endswith("/accuracy")):
            print(f"  {name:42}{value:.4f}")
    print(f"They are in {folder}. For the pictures, run `reid report` on that folder.")
