"""A worker's progress line."""

import shutil
import sys
import time

from tqdm import tqdm

_LOG_EVERY_S = 30


class Status:
    """Redrawn in place on a terminal. A log file gets a whole line now and then."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._started = self._logged = time.monotonic()

    def show(self, text: str) -> None:
        now = time.monotonic()
        line = f"[{tqdm.format_interval(now - self._started)}] {text}"
        if self._live:
            self.clear()
            print(line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
        elif now - self._logged >= _LOG_EVERY_S:
            self._logged = now
            self.say(line)

    def say(self, news: str) -> None:
        """Print a line that stays."""
        self.clear()
        print(news, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=sys.stderr)
