import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

if sys.version_info >= (3, 15):
    pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")

from data_modules.errors import InputError
from reid_lightning import Matcher, checkpoint, cli, export, models
from tests.reference.toys import disturb_norms

GUIDE = Path(__file__).parents[2] / "docs" / "python.md"


def fast():
    encoder = models.FastEncoder()
    return models.Network(encoder, models.SymmetricMLP(encoder.dim))


def fusion():
    encoder = models.FusionEncoder(models.FastEncoder(), models.ImageEncoder("test_resnet", False, 32))
    return models.Network(encoder, models.FusionHead(encoder.dim))


def paper():
    return models.Network(models.PointTransformer(points=32), models.RTMM(64))


def test_the_guide_runs_the_export_with_onnxruntime_alone(tmp_path):
    torch.manual_seed(0)
    checkpoint.save_network(tmp_path / "last.ckpt", disturb_norms(fast()))
    cli.run(["export", str(tmp_path / "last.ckpt"), "--out", str(tmp_path / "exported")])
    rng = np.random.default_rng(1)
    clouds = [rng.uniform([-2, -1, -1, 0], 1, (count, 4)).astype(np.float32) for count in (2, 50, 7000)]
    np.savez(tmp_path / "clouds.npz", *clouds)
    (example,) = (
        code for code in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S) if "onnx" in code
    )
    script = (
        f"import sys, numpy\nclouds = list(numpy.load('clouds.npz').values())\n{example}\n"
        "assert not {'torch', 'reid_lightning'} & set(sys.modules)\nnumpy.save('logits', logits)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

    matcher = Matcher.load(tmp_path / "last.ckpt")
    expected = matcher.score(matcher.encode(clouds), matcher.encode(clouds))
    assert expected.std() > 1e-3
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, atol=1e-4)
    with pytest.raises(InputError, match="holds other files"):
        cli.run(["export", str(tmp_path / "last.ckpt"), "--out", str(tmp_path / "exported")])


@pytest.mark.parametrize("build", [paper, fusion])
def test_other_networks_export(build, tmp_path):
    torch.manual_seed(0)
    export.export(disturb_norms(build()), tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["largest_error"] < 1e-4


def test_a_graph_that_disagrees_is_not_written(tmp_path):
    class Unfaithful(models.SymmetricMLP):
        def forward(self, a, b):
            return super().forward(a, b) + 0.01 * torch.compiler.is_exporting()

    network = fast()
    network.head = Unfaithful(network.encoder.dim)
    with pytest.raises(InputError, match="nothing was written"):
        export.export(network, tmp_path)
    assert not list(tmp_path.iterdir())
