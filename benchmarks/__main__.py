"""The speed benchmarks that need no second environment, each in a fresh process. Arguments name a subset."""

import subprocess
import sys

BENCHMARKS = (
    "paper_model",
    "fast_model",
    "presets",
    "epoch_overhead",
    "cropping",
    "preparing",
    "loading",
    "table_scale",
    "tracking",
    "heiv",
    "waiting",
)

if __name__ == "__main__":
    names = sys.argv[1:] or BENCHMARKS
    failed = [
        name for name in names if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode
    ]
    sys.exit(f"These benchmarks failed: {', '.join(failed)}." if failed else 0)
