"""The MCP proxy over stdio: it runs the server, and shows every line in both directions to the session."""

import logging
import os
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from arcaeon_instrument._internal.adapters.command import SignalForwarder, original_environment
from arcaeon_instrument._internal.adapters.mcp.messages import MAX_FRAME_BYTES, id_in
from arcaeon_instrument._internal.adapters.mcp.session import McpSession, Refused, refusal
from arcaeon_instrument._internal.recording.events import Outcome
from arcaeon_instrument._internal.store.files import write_all

# The server is the thing that is being watched, so it gets neither the record's location nor its keys.
_WITHHELD = re.compile(r"ARCAEON_(STORE|NAMESPACE|\w*_(KEY|TOKEN))")
_CHUNK_BYTES = 1 << 16
_SECONDS_FOR_LAST_OUTPUT = 0.2
_STDIN = 0
_STDOUT = 1

logger = logging.getLogger("arcaeon_instrument")


class Piece(NamedTuple):
    """A part of a frame that is too long to keep in memory."""

    data: bytes
    is_last: bool


def frames_from(fd: int, read: Callable[[int, int], bytes] = os.read) -> Iterator[bytes | Piece]:
    """Yield each line with its line end. A line that is longer than `MAX_FRAME_BYTES` comes in pieces."""
    held: list[bytes] = []
    held_bytes = 0
    is_long = False
    while chunk := read(fd, _CHUNK_BYTES):
        start = 0
        while end := chunk.find(b"\n", start) + 1:
            frame = b"".join([*held, chunk[start:end]]) if held else chunk[start:end]
            held = []
            held_bytes = 0
            start = end
            yield Piece(frame, True) if is_long else frame
            is_long = False
        if start < len(chunk):
            held.append(chunk[start:])
            held_bytes += len(held[-1])
            if held_bytes > (_CHUNK_BYTES if is_long else MAX_FRAME_BYTES):
                # The newest chunk is kept back, so that the last piece is long enough to hold the id.
                yield Piece(b"".join(held[:-1]), False)
                held = held[-1:]
                held_bytes = len(held[0])
                is_long = True
    if held:
        yield Piece(b"".join(held), True) if is_long else b"".join(held)


class StdioProxy:
    """Starts the server `command`, and relays between it and this process's standard input and output.

    The server inherits standard error, so a flood there cannot block the relay.
    """

    def __init__(self, session: McpSession, command: Sequence[str]) -> None:
        self._session = session
        self._output_lock = threading.RLock()
        self._reads = 0  # This is odd while the relay is waiting for the server's output.
        self._signals = SignalForwarder()
        self._server = subprocess.Popen(
            [shutil.which(command[0]) or command[0], *command[1:]],  # On Windows, `which` finds npx.cmd.
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                name: value for name, value in original_environment().items() if not _WITHHELD.fullmatch(name)
            },
        )
        self._signals.forward_to(self._server)
        self._replies = self._start_thread(self._relay_replies)
        self._start_thread(self._relay_requests)

    def wait(self) -> int:
        """Wait for the server and its last output. Return its exit status, which is negative for a signal."""
        status = self._server.wait()
        while self._replies.is_alive():
            reads = self._reads
            self._replies.join(_SECONDS_FOR_LAST_OUTPUT)
            # Give up if nothing moves. A child of the server may keep the pipe open for ever, and a client
            # that has sent a signal may no longer be reading.
            if self._reads == reads and (reads % 2 or self._signals.received):
                break
        was_stopped = bool(self._signals.received) or status == -signal.SIGINT
        error = f"the server ended with status {status} before it answered"
        outcome = Outcome("cancelled" if was_stopped else "error", error=error, reason="unanswered")
        self._session.end_all(outcome)
        self._session.server.tasks.end_failed()
        return status

    def _start_thread(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception:
                logger.exception("The proxy failed, so it stops its server")
                self._server.terminate()

        thread = threading.Thread(target=guarded, name="arcaeon-relay", daemon=True)
        thread.start()
        return thread

    def _relay_requests(self) -> None:
        assert self._server.stdin
        with suppress(OSError), self._server.stdin as server:
            start = b""
            for frame in frames_from(_STDIN):
                if isinstance(frame, Piece):
                    start = start or frame.data[:1000]
                    if frame.is_last:
                        why = f"it is larger than {MAX_FRAME_BYTES >> 20} MiB"
                        self._send_to_client(refusal(id_in(start, frame.data), why).answer)
                        start = b""
                    continue
                try:
                    if not frame.isspace():
                        self._session.from_client(frame)
                except Refused as refused:
                    self._send_to_client(refused.answer)
                else:
                    write_all(server.fileno(), frame)

    def _relay_replies(self) -> None:
        assert self._server.stdout
        frames = frames_from(self._server.stdout.fileno(), self._read_from_server)
        for frame in frames:
            if isinstance(frame, Piece):
                self._relay_long_reply(frame, frames)
            else:
                self._session.from_server(frame)
                self._send_to_client(frame)

    def _relay_long_reply(self, first: Piece, rest: Iterator[bytes | Piece]) -> None:
        with self._output_lock:  # No other answer may come between the pieces.
            self._send_to_client(first.data)
            for piece in rest:
                assert isinstance(piece, Piece)
                self._send_to_client(piece.data)
                if piece.is_last:
                    self._session.unreadable_reply(id_in(first.data, piece.data))
                    return

    def _read_from_server(self, fd: int, size: int) -> bytes:
        self._reads += 1
        chunk = os.read(fd, size)
        self._reads += 1
        return chunk

    def _send_to_client(self, data: bytes) -> None:
        with self._output_lock:
            try:
                write_all(_STDOUT, data)
            except OSError:
                return  # The client has left. The replies to its calls are still worth recording.
