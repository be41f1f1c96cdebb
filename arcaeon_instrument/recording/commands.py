"""Running a command in any language as a run. Its output, exit code and signals pass through."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.recording.artefacts import bind_artefact
from arcaeon_instrument.recording.runs import RUN_VARIABLE, OwnRun
from arcaeon_instrument.store.files import write_all
from arcaeon_instrument.store.protocol import Store
from arcaeon_instrument.store.run_rows import end_of_whole_rows, run_rows

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_A_KEYBOARD = ("SIGINT", "SIGQUIT")
_SECONDS_FOR_LAST_OUTPUT = 1.0


def run_command(run: OwnRun, command: Sequence[str]) -> int:
    """Gives the exit status, negative for a signal, and leaves the children's calls and usage in `run`."""
    store = run.channel.store
    starts = _ends_of_ledgers(store)
    given = {
        RUN_VARIABLE: run.id,
        "ARCAEON_STORE": store.location,
        "ARCAEON_NAMESPACE": run.channel.namespace,
    }
    status = _execute(run, command, os.environ | given)
    for name in store.ledgers():
        with suppress(OSError), store.snapshot(name) as snapshot:
            for row in run_rows(snapshot, starts.get(name, 0), run=run.id):
                with suppress(KeyError, TypeError, ValueError):
                    run.so_far.take(row)
    return status


def check_file(run: OwnRun, path: Path, before: tuple[int, int] | None) -> str | None:
    """Gives what is wrong. A file that the run did not write, or left empty, is no evidence of it."""
    try:
        bound = bind_artefact(path)
    except (OSError, ValueError) as error:
        run.note_evidence(False, None, {"path": str(path), "error": str(error)})
        return str(error)
    wrong = "it is empty" if not bound["source_meta"]["content_length"] else None
    wrong = "the run did not write it" if version_of(path) == before else wrong
    run.note_evidence(not wrong, bound["digest"], {**bound, "error": wrong})
    return wrong


def version_of(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        found = path.stat()
        return found.st_ctime_ns, found.st_size
    return None


def _ends_of_ledgers(store: Store) -> dict[LedgerName, int]:
    ends = {}
    for name in store.ledgers():
        with suppress(OSError), store.snapshot(name) as snapshot:
            ends[name] = end_of_whole_rows(snapshot)
    return ends


def _execute(run: OwnRun, command: Sequence[str], environment: dict[str, str]) -> int:
    # A terminal is handed over as it is. Other output is counted on its way, in one pipe if it has one end.
    on_terminal = os.isatty(1) or os.isatty(2)
    piped = None if on_terminal else subprocess.PIPE
    errors = subprocess.STDOUT if piped and os.path.sameopenfile(1, 2) else piped
    if run.so_far.owner and sys.platform != "win32":
        os.set_inheritable(run.channel.store.owners().own()[1], True)  # the run is alive while its command is
    early: list[int] = []
    child: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, _: object) -> None:
        if signal.Signals(number).name in _FROM_A_KEYBOARD and _is_in_the_foreground():
            return  # the terminal has sent it to the command too
        child.send_signal(number) if child else early.append(number)

    for name in (*_PASSED_ON, *_FROM_A_KEYBOARD):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    child = subprocess.Popen(command, env=environment, stdout=piped, stderr=errors, close_fds=False)
    for number in early:
        child.send_signal(number)
    relays = [_Relay(pipe, fd) for fd, pipe in ((1, child.stdout), (2, child.stderr)) if pipe]
    status = child.wait()
    for relay in relays:
        relay.finish()
    run.output_bytes = None if on_terminal else sum(relay.count for relay in relays)
    return status


def _is_in_the_foreground() -> bool:
    if sys.platform == "win32":
        return True
    for fd in (0, 1, 2):
        with suppress(OSError):
            return os.tcgetpgrp(fd) == os.getpgrp()
    return False


class _Relay(threading.Thread):
    def __init__(self, pipe: IO[bytes], fd: int) -> None:
        super().__init__(daemon=True)
        self._pipe, self._fd, self.count, self._writing = pipe, fd, 0, False
        self.start()

    def run(self) -> None:
        # If our reader leaves, closing the pipe tells the command so, as it would be told without us.
        with self._pipe, suppress(OSError):
            while chunk := os.read(self._pipe.fileno(), 1 << 16):
                self.count, self._writing = self.count + len(chunk), True
                write_all(self._fd, chunk)
                self._writing = False

    def finish(self) -> None:
        """A slow reader is waited for. A daemon that keeps the pipe open is not."""
        self.join(_SECONDS_FOR_LAST_OUTPUT)
        while self.is_alive() and self._writing:
            self.join(_SECONDS_FOR_LAST_OUTPUT)
