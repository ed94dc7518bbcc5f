import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ABOVE_MODELS = r"reid_lightning\.(tasks|training|sweep|report|tracking|commands)"


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("data_modules", "reid_lightning|tests|benchmarks"),
        ("reid_lightning", "tests|benchmarks"),
        ("reid_lightning/models", f"lightning|{ABOVE_MODELS}"),
        ("reid_lightning/losses", f"lightning|{ABOVE_MODELS}"),
        ("reid_lightning/tasks", r"reid_lightning\.(training|sweep|report|commands)"),
        ("reid_lightning/training", r"reid_lightning\.(sweep|tracking|commands)"),
        ("reid_lightning/sweep", r"reid_lightning\.(tracking|commands)"),
        ("reid_lightning/tracking", r"reid_lightning\.(tasks|training|sweep|report|commands)"),
        ("reid_lightning/report", r"reid_lightning\.(models|tasks|training|sweep|commands)"),
    ],
)
def test_imports_point_one_way(folder, forbidden):
    sources = list((ROOT / folder).rglob("*.py"))
    assert sources
    assert not [
        path for path in sources if re.search(rf"(?m)^\s*(from|import) ({forbidden})\b", path.read_text())
    ]


def test_the_manuals_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert len(links) > 20
    assert not [(page.name, link) for page, link in links if not (page.parent / link).exists()]
