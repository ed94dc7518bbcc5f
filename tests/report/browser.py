"""Reports in headless Chromium. `python -m tests.report.browser SWEEP docs/report.png` draws the picture."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from reid_lightning.report import write_report
from reid_lightning.report.study import read_study

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
_FLAGS += " --disable-component-update --disable-sync --hide-scrollbars"


def _open(page, script, *flags):
    """Load a copy of the page that has nothing beside it, and run `script` once it is loaded."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder) / "alone.html"
        copy.write_text(f"{page.read_text('utf-8')}<script>onload = () => {{ {script} }}</script>", "utf-8")
        command = [CHROMIUM, *_FLAGS.split(), f"--user-data-dir={folder}/profile", *flags, copy.as_uri()]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            command.insert(1, "--no-sandbox")
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


def evaluate(page, expression, width_px=1280):
    """The value of a JavaScript expression in the loaded page."""
    script = f"document.body.dataset.result = JSON.stringify({expression})"
    dom = _open(page, script, "--dump-dom", f"--window-size={width_px},900")
    return json.loads(html.unescape(re.search(r'<body data-result="([^"]*)"', dom)[1]))


def picture(sweep, out):
    """The ranking, the curves and the first errors of a simulated sweep."""
    if not all(run.facts["simulated"] for run in read_study(sweep).runs):
        sys.exit("The picture is published, so it must come from simulated data.")
    script = """
        const all = selector => [...document.querySelectorAll(selector)];
        const curves = all("#conditions figure");
        const kept = [curves[0], curves[2], curves[3]];
        all("#conditions .charts")[0].replaceChildren(...kept);
        all(`section:not(#ranking, #conditions, #errors), h1, .tiles, section p, details, .legend,
            #ranking > :nth-child(n + 4), #conditions h2,
            #errors > :nth-child(-n + 4):not(h2), #errors figure:nth-child(n + 4)`
        ).forEach(each => each.remove());
    """
    _open(write_report(sweep), script, f"--screenshot={out.resolve()}", "--window-size=1280,1800")
    shot = Image.open(out).convert("RGB")
    ground = shot.getpixel((2, 2))
    bottom = max(y for y in range(shot.height - 200) if shot.getpixel((shot.width // 2, y)) != ground)
    shot = shot.crop((24, 12, shot.width - 24, bottom + 16))
    shot.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=3).save(out, optimize=True)


if __name__ == "__main__":
    picture(*map(Path, sys.argv[1:]))
