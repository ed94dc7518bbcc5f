"""What the W&B runs and the dashboards agree on."""

import os

STEP = "trainer/global_step"
POINTS = "density/points"  # the x axis of the density plots
HARD_PAIRS = "hard_pairs"


def project() -> str:
    return os.environ.get("WANDB_PROJECT", "reid-lightning")
