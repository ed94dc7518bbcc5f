"""Stands in for `reid fit`, without its imports. The variant's label says how it behaves.

Its accuracy is 1 - (lr - 0.3)^2. Every start is noted in the file that $STARTS names.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

options = dict(argument.split("=", 1) for argument in sys.argv[1:])
settings, out = json.loads(options["--config"]), Path(options["--out"])
settings |= settings.get("variant", {})
label, starts = settings.get("label", ""), Path(os.environ["STARTS"])
accuracy = 1 - (settings.get("model.lr", 0) - 0.3) ** 2 + settings.get("seed_everything", 0) / 1000


def write(name, text):
    (out / ".partial").write_text(text)
    (out / ".partial").replace(out / name)


out.mkdir(parents=True, exist_ok=True)
write("history.csv", f"epoch,train/loss,val/accuracy\n1,0.7,\n2,0.6,{accuracy}\n3,0.5,{accuracy}\n")
with starts.open("a") as file:
    file.write(json.dumps({"name": out.name, "pid": os.getpid(), "worker": os.getppid()}) + "\n")
if label.startswith("waits"):
    while not starts.with_name("go").exists():
        time.sleep(0.02)
elif not starts.with_name("go").exists():
    if label == "refuses":
        sys.exit("error: The disk is full.")
    if label == "fills":
        sys.exit(f"error: last.ckpt: {os.strerror(28)}.")
    if label == "crashes":
        raise RuntimeError("shapes differ")
    if label == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
write("run.json", json.dumps({"simulated": True, "seconds": 1.0}))
write("metrics.json", json.dumps({"val/accuracy": accuracy}))
