"""Progress on standard error, once the work has turned out to be long."""

import sys
import time

from arcaeon_instrument.cli.output import printable

QUIET_SECONDS = 1.0
_TERMINAL_SECONDS, _LOG_SECONDS = 0.2, 5.0


class ProgressLine:
    """Rewrites one line on a terminal. A log gets a new line now and then."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._due = time.monotonic() + QUIET_SECONDS
        self._shown = False

    def __call__(self, name: str, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + (_TERMINAL_SECONDS if self._on_terminal else _LOG_SECONDS)
            self._shown = True
            text = (
                f"Checking {printable(name)[-40:]}: {done * 100 // max(total, 1)}% of {total / 1e6:,.0f} MB"
            )
            sys.stderr.write(f"\r{text}\x1b[K" if self._on_terminal else f"{text}\n")
            sys.stderr.flush()

    def close(self) -> None:
        if self._shown and self._on_terminal:
            sys.stderr.write("\r\x1b[K")
            sys.stderr.flush()
