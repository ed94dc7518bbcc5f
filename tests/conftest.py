import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, one to a core
os.environ["WANDB_MODE"] = "offline"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ["REID_CACHE"] = str(folder)
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(folder / "wandb")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("REID_REAL_DATA"):
        pytest.skip("REID_REAL_DATA does not name a folder of real sensor data")
    return Path(os.environ["REID_REAL_DATA"]).resolve()
