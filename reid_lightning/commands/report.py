"""`reid report`."""

from pathlib import Path

from reid_lightning.commands import Parser
from reid_lightning.report import write_report


def main(argv: list[str]) -> None:
    parser = Parser("report", "Write DIR/report.html, and its tables as CSV and LaTeX in DIR/tables.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="A run folder or a sweep folder.")
    parser.add_argument("--out", type=Path, help="Write there instead, as for a read-only DIR.")
    options = parser.parse_args(argv)
    print(f"Wrote {write_report(options.folder, options.out)}")
