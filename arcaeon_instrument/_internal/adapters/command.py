"""Recording a command in any language as a run.

The command has to behave as it would without us, so signals are passed on to it and its output is disturbed
as little as possible. Recorders in its processes join the run through the environment, and their rows are
collected when it ends.
"""

import errno
import os
import select
import shutil
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.recording.artefacts import bind_artefact
from arcaeon_instrument._internal.recording.runs import RUN_VARIABLE, OwnRun
from arcaeon_instrument._internal.store.files import write_all
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.store.queries import end_of_whole_rows, run_rows

_FORWARDED_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT")
_SECONDS_FOR_LAST_OUTPUT = 0.2
_STDOUT = 1
_STDERR = 2


def run_command(run: OwnRun, command: Sequence[str]) -> int:
    """Run `command`, and add its calls and usage to `run`. Return its status (negative for a signal)."""
    store = run.writer.store
    offsets = _ends_of_ledgers(store)
    variables = {
        RUN_VARIABLE: run.id,
        "ARCAEON_STORE": store.address,
        "ARCAEON_NAMESPACE": run.writer.namespace,
    }
    if run.so_far.owner and sys.platform != "win32":
        _, lock = store.owners().own()
        if lock:
            os.set_inheritable(lock, True)  # The run then counts as alive for as long as its command is.
    status, run.output_bytes = _execute(command, original_environment() | variables)
    for name in store.ledgers():
        with suppress(OSError), store.snapshot(name) as snapshot:
            for row in run_rows(snapshot, offsets.get(name, 0), run=run.id):
                with suppress(KeyError, TypeError, ValueError):
                    run.so_far.take(row)
    return status


def _ends_of_ledgers(store: Store) -> dict[LedgerName, int]:
    ends = {}
    for name in store.ledgers():
        with suppress(OSError), store.snapshot(name) as snapshot:
            ends[name] = end_of_whole_rows(snapshot)
    return ends


class EvidenceFile:
    """A file that a command has to write. Make this before the command runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._before = self._version()

    def add_to(self, run: OwnRun) -> str | None:
        """Record the check of the file in `run`. Return what is wrong with the file, if anything is."""
        try:
            bound = bind_artefact(self.path)
        except (OSError, ValueError) as error:
            run.note_evidence(False, None, {"path": str(self.path), "error": str(error)})
            return str(error)
        problem = None
        if self._version() == self._before:
            problem = "the run did not write it"
        elif not bound["source_meta"]["content_length"]:
            problem = "it is empty"
        run.note_evidence(not problem, bound["digest"], {**bound, "error": problem})
        return problem

    def _version(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            found = self.path.stat()
            return found.st_ino, found.st_mtime_ns, found.st_size
        return None


# Output


def _execute(command: Sequence[str], environment: dict[str, str]) -> tuple[int, int | None]:
    """Run `command`. Return its status, and the size of its output if that can be known.

    Output to a pipe is relayed and counted, and a file is measured afterwards. A terminal is left alone.
    """
    outputs = {fd: os.fstat(fd) for fd, stream in ((_STDOUT, sys.stdout), (_STDERR, sys.stderr)) if stream}
    are_merged = len(outputs) == 2 and os.path.samestat(outputs[_STDOUT], outputs[_STDERR])
    if are_merged:
        del outputs[_STDERR]
    files = {fd: found for fd, found in outputs.items() if stat.S_ISREG(found.st_mode)}
    piped = {fd for fd, found in outputs.items() if stat.S_ISFIFO(found.st_mode) and sys.platform != "win32"}
    stdout = subprocess.PIPE if _STDOUT in piped else None
    stderr = subprocess.PIPE if _STDERR in piped else None
    if are_merged and stdout:
        stderr = subprocess.STDOUT

    def start(words: Sequence[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(words, env=environment, stdout=stdout, stderr=stderr, close_fds=False)

    signals = SignalForwarder()
    try:
        child = start(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        # This is a script without a #! line. Shells and `env` run those too.
        child = start(["/bin/sh", shutil.which(command[0]) or command[0], *command[1:]])
    signals.forward_to(child)
    pipes = {pipe: fd for fd, pipe in ((_STDOUT, child.stdout), (_STDERR, child.stderr)) if pipe}
    size = _relay_output(child, pipes)
    status = child.wait()
    size += sum(max(0, os.fstat(fd).st_size - found.st_size) for fd, found in files.items())
    is_all_counted = len(piped) + len(files) == len(outputs)
    return status, size if is_all_counted else None


def _relay_output(child: subprocess.Popen[bytes], pipes: dict[IO[bytes], int]) -> int:
    """Copy each of the child's pipes to its file descriptor. Return the number of bytes."""
    size = 0
    deadline = None
    while pipes and (deadline is None or time.monotonic() < deadline):
        if deadline is None and child.poll() is not None:
            deadline = time.monotonic() + _SECONDS_FOR_LAST_OUTPUT
        readable, _, _ = select.select(list(pipes), [], [], 0.05)
        for pipe in readable:
            chunk = os.read(pipe.fileno(), 1 << 20)
            size += len(chunk)
            try:
                write_all(pipes[pipe], chunk)
            except OSError:
                chunk = b""  # Our reader has left. Closing the pipe passes that on to the command.
            if not chunk:
                del pipes[pipe]
                pipe.close()
    # A pipe that is still open belongs to a background process, which must not lose its output when we exit.
    for pipe, fd in pipes.items():
        with suppress(OSError):
            subprocess.Popen(["/bin/cat"], stdin=pipe, stdout=fd, stderr=subprocess.DEVNULL)
    return size


# Environment and signals


def original_environment() -> dict[str, str]:
    """Return the environment without the LC_CTYPE that Python adds when there is no locale, as under cron."""
    environment = dict(os.environ)
    with suppress(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            environment.pop("LC_CTYPE", None)
    return environment


class SignalForwarder:
    """Passes this process's signals on to a child. Make it before the child, so that none is lost."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._child: subprocess.Popen[bytes] | None = None
        for name in (*_FORWARDED_SIGNALS, *_KEYBOARD_SIGNALS):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def forward_to(self, child: subprocess.Popen[bytes]) -> None:
        self._child = child
        for number in self.received[:]:
            child.send_signal(number)

    def _on_signal(self, number: int, _: object) -> None:
        if signal.Signals(number).name in _KEYBOARD_SIGNALS and _is_in_the_foreground():
            return  # The terminal has sent the signal to the child too.
        self.received.append(number)
        if self._child:
            self._child.send_signal(number)


def _is_in_the_foreground() -> bool:
    if sys.platform == "win32":
        return True
    for fd in (0, _STDOUT, _STDERR):
        with suppress(OSError):
            return os.tcgetpgrp(fd) == os.getpgrp()
    return False


def die_of(number: int) -> None:
    """Kill this process with a signal, so that its parent sees the same end as that of the child."""
    with suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
