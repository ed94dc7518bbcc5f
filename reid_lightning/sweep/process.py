"""One trial's process, and what its log tells."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from reid_lightning.sweep.slots import Slot

_TAIL_BYTES = 2**14
_GRACE_S = 10
_PR_SET_PDEATHSIG = 1


def _dying_with_parent() -> Callable[[], None] | None:
    """On Linux, a trial does not outlive a killed runner. Elsewhere it goes on, and keeps its claim."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class TrialProcess:
    def __init__(self, command: list[str], slot: Slot, log: IO[bytes]) -> None:
        self.slot, self.log = slot, log
        self._start = os.fstat(log.fileno()).st_size  # earlier attempts wrote what comes before
        self._process = subprocess.Popen(
            command,
            env=slot.environment(),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # a group, so that its ranks and loaders can be ended with it
            preexec_fn=_dying_with_parent(),
        )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def end(self) -> None:
        """End the process and whatever it started."""
        if not self.has_ended():
            self.signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
        self.signal(signal.SIGKILL)
        self._process.wait()

    def _tail(self) -> str:
        with Path(self.log.name).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, self._start))
            return file.read().decode(errors="replace")

    def progress(self) -> tuple[str, int]:
        """The stage that its progress bar last showed, and the percentage."""
        bars = re.findall(r"(Training|Evaluating): +(\d+)%", self._tail())
        return (bars[-1][0].lower(), int(bars[-1][1])) if bars else ("starting", 0)

    def cause(self) -> str:
        """Why it ended without a result."""
        code = self._process.returncode
        if code < 0:
            hint = " It may have run out of memory: lower --parallel." if -code == signal.SIGKILL else ""
            return f"Ended by signal {-code} ({signal.strsignal(-code)}).{hint}"
        found = re.findall(
            r"(?m)^(?:\[rank\d+\]: )?(?:error: (.+)|([\w.]*(?:Error|Exception)\b.*))", self._tail()
        )
        return "".join(found[-1]).strip()[:500] if found else f"Ended with status {code} and no result."
