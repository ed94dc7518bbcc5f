"""`--online`: the same sweep, steered by the W&B service through `wandb sweep` and `wandb agent`."""

import io
import logging
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock

from data_modules.errors import InputError
from data_modules.files import LOCK_NAME, read_text, require_unused, write_text
from data_modules.outputs import OutputSet
from reid_lightning import presets
from reid_lightning.sweep.definition import TRIAL_JSON
from reid_lightning.sweep.plan import Plan
from reid_lightning.sweep.slots import Slot
from reid_lightning.training.wandb_project import project

logger = logging.getLogger(__name__)

WANDB = [sys.executable, "-m", "wandb"]
FILE = "wandb-sweep.yaml"
_ID_FILE = "wandb-sweep-id.txt"
# `wandb agent` exits with status 0 after these, so its output is the only evidence.
_AGENT_SHUTDOWN = re.compile(r"Detected \d+ (?:consecutive )?failed runs[^\n\x1b]*")
_TRIAL_START = "Agent starting run"
_OUTPUT_TIMEOUT_S = 5  # a process that outlives its agent may keep the pipe open


def hosted_file(plan: Plan) -> dict[str, Any]:
    """The sweep file with what it left out filled in, and the command line's overrides in its command."""
    sweep = plan.sweep
    if dict(plan.options).get("--wandb", "").lower() in ("false", "no"):
        raise InputError("--online needs the trials' W&B runs. Remove --wandb false.")
    command = ["${env}", "${interpreter}", "-m", "${program}", "fit"]
    for option, value in plan.options:
        command += [option, value] if value == TRIAL_JSON else [f"{option}={value}"]  # a macro stands alone
    return sweep.content | {
        "name": sweep.name,
        "project": os.environ.get("WANDB_PROJECT") or sweep.content.get("project") or project(),
        "program": "reid_lightning",
        "method": sweep.method,
        "metric": (sweep.content.get("metric") or {}) | {"name": sweep.metric, "goal": sweep.goal},
        "run_cap": sweep.size,
        "command": [*command, *plan.get_group_arguments(), "--online"],
    }


def _get_identity(content: dict[str, Any]) -> dict[str, Any]:
    """A q_uniform grid's `run_cap` is left out, because version 1 computed another size for it."""
    has_quantised_grid = content.get("method") == "grid" and "'q_uniform'" in repr(content.get("parameters"))
    return content | {"run_cap": None} if has_quantised_grid else content


def _create(content: dict[str, Any], out: Path) -> str:
    """The hosted sweep's path. It is created once, so that a rerun or another machine joins it."""
    require_unused(out, FILE)
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / LOCK_NAME):  # workers that start together wait for the first
        if (out / _ID_FILE).is_file():
            if _get_identity(presets.read_yaml(out / FILE)) != _get_identity(content):
                raise InputError(f"{out} holds a different sweep. Choose another --out.")
            return read_text(out / _ID_FILE).strip()
        with OutputSet(out, "sweep").stage_files() as staging_directory:
            write_text(staging_directory / FILE, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
        made = subprocess.run(
            [*WANDB, "sweep", str((out / FILE).resolve())],
            env={**os.environ, "WANDB_MODE": "online"},
            stdin=subprocess.DEVNULL,  # a prompt for the key would be hidden
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        print(made.stdout, end="", file=sys.stderr)
        if made.returncode or not (found := re.search(r"wandb agent '?([^\n'\x1b]+)", made.stdout)):
            raise InputError("`wandb sweep` made no sweep. Run `wandb login`, or leave out --online.")
        write_text(out / _ID_FILE, found[1].strip())
        return found[1].strip()


class _Agent:
    """A `wandb agent` process, whose output is forwarded to stderr and scanned for failures."""

    def __init__(self, sweep_path: str, slot: Slot) -> None:
        # An agent starts whichever `python` comes first on the PATH.
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        self.shutdown_message = ""
        self.trial_errors: list[str] = []  # one for each started trial; empty if it printed no error
        self.process = subprocess.Popen(
            [*WANDB, "agent", sweep_path],
            env=slot.environment() | {"PATH": path, "WANDB_MODE": "online"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._forward_output, daemon=True)
        self._reader.start()

    def _forward_output(self) -> None:
        assert self.process.stdout is not None
        # Without translation, a progress bar's carriage return ends a line and is forwarded unchanged.
        with io.TextIOWrapper(self.process.stdout, errors="replace", newline="") as output:
            for line in output:
                if found := _AGENT_SHUTDOWN.search(line):
                    self.shutdown_message = found[0].strip()
                elif _TRIAL_START in line:
                    self.trial_errors.append("")
                elif line.startswith("error: ") and self.trial_errors:
                    self.trial_errors[-1] = line.removeprefix("error: ").strip()
                with suppress(OSError):  # the agent blocks unless its pipe is drained
                    print(line, end="", file=sys.stderr, flush=True)

    def wait_for_exit(self) -> None:
        self.process.wait()
        self._reader.join(_OUTPUT_TIMEOUT_S)


def run(plan: Plan, out: Path, slots: list[Slot]) -> None:
    """Run one agent in each slot, until the service has no more trials."""
    sweep_path = _create(hosted_file(plan), out)
    logger.info(f"Starting {len(slots)} agents for {sweep_path}. Their run folders go under runs/.")
    agents = [_Agent(sweep_path, slot) for slot in slots]
    try:
        for agent in agents:
            agent.wait_for_exit()
    finally:
        for agent in agents:
            agent.process.terminate()
    for agent in agents:
        if agent.shutdown_message or agent.process.returncode:
            cause = agent.shutdown_message or f"It exited with status {agent.process.returncode}."
            raise InputError(f"`wandb agent` failed: {cause} Remove the cause above, and run it again.")
    if (errors := [error for agent in agents for error in agent.trial_errors]) and all(errors):
        raise InputError(f"All {len(errors)} trial(s) of `wandb agent` failed: {errors[-1]}")
