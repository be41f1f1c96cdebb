"""Running an MCP server, with every byte to and from it passing the seam."""

import logging
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from arcaeon_instrument.adapters.mcp.frames import MAX_FRAME_BYTES, Piece, frames_from, id_in
from arcaeon_instrument.adapters.mcp.seam import Seam
from arcaeon_instrument.recording.events import Outcome
from arcaeon_instrument.recording.processes import environment_as_given, pass_signals_on
from arcaeon_instrument.store.files import write_all

# The server is what is being watched, so it is not told where the record is or given its keys.
_WITHHELD = [
    f"ARCAEON_{name}" for name in ("STORE", "NAMESPACE", "SIGNING_KEY", "SUBJECT_KEY", "WITNESS_KEY")
]
_SECONDS_FOR_LAST_OUTPUT = 0.2
_STDIN, _STDOUT = 0, 1

logger = logging.getLogger("arcaeon_instrument")


class Relay:
    """Standard error is the server's own, so a flood there cannot block anything here."""

    def __init__(self, seam: Seam, command: Sequence[str]) -> None:
        self._seam = seam
        self._output = threading.RLock()
        self._reads = 0  # odd while waiting for the server
        children: list[subprocess.Popen[bytes]] = []
        self._signals = pass_signals_on(children)
        self._server = subprocess.Popen(
            [shutil.which(command[0]) or command[0], *command[1:]],  # which finds npx.cmd on Windows
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: value for name, value in environment_as_given().items() if name not in _WITHHELD},
        )
        children.append(self._server)
        for number in self._signals[:]:
            self._server.send_signal(number)
        self._replies = self._thread(self._to_client)
        self._thread(self._to_server)

    def wait(self) -> int:
        """The server's status, which is negative for a signal."""
        status = self._server.wait()
        while self._replies.is_alive():
            reads = self._reads
            self._replies.join(_SECONDS_FOR_LAST_OUTPUT)
            # A child of the server may keep the pipe open for ever. A client that stopped us may not read.
            if self._reads == reads and (reads % 2 or self._signals):
                break
        was_stopped = bool(self._signals) or status == -signal.SIGINT
        error = f"the server ended with status {status} before it answered"
        self._seam.end_all(Outcome("cancelled" if was_stopped else "error", error=error, reason="unanswered"))
        return status

    def _thread(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception:
                logger.exception("The proxy failed, so it stops its server")
                self._server.terminate()

        (thread := threading.Thread(target=guarded, name="arcaeon-relay", daemon=True)).start()
        return thread

    def _to_server(self) -> None:
        assert self._server.stdin
        with suppress(OSError), self._server.stdin as server:
            start = b""
            for frame in frames_from(_STDIN):
                if isinstance(frame, Piece):
                    start = start or frame.data[:1000]
                    if frame.is_last:
                        why = f"it is larger than {MAX_FRAME_BYTES >> 20} MiB"
                        self._tell(self._seam.refuse(id_in(start, frame.data), why))
                        start = b""
                elif (answer := self._seam.from_client(frame)) is None:
                    write_all(server.fileno(), frame)
                else:
                    self._tell(answer)

    def _to_client(self) -> None:
        assert self._server.stdout
        frames = frames_from(self._server.stdout.fileno(), self._read)
        for frame in frames:
            if not isinstance(frame, Piece):
                self._seam.from_server(frame)
                self._tell(frame)
                continue
            with self._output:
                self._tell(frame.data)
                for piece in frames:
                    assert isinstance(piece, Piece)
                    self._tell(piece.data)
                    if piece.is_last:
                        self._seam.unreadable_reply(id_in(frame.data, piece.data))
                        break

    def _read(self, fd: int, size: int) -> bytes:
        self._reads += 1
        chunk = os.read(fd, size)
        self._reads += 1
        return chunk

    def _tell(self, data: bytes) -> None:
        """If the client has left, the replies to its calls are still worth recording."""
        with self._output:
            try:
                write_all(_STDOUT, data)
            except OSError:
                return
