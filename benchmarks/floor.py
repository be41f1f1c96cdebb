"""The least work that the format allows: for each of a call's two rows, lock, check the files, hash and
write.

This masks nothing, validates nothing and handles no failure. Run as a program, it is an MCP proxy that does
only that work.
"""

import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from langchain_core.callbacks import BaseCallbackHandler

_OTHER_FIELDS = "x" * 400  # This brings a row to its real size.


def _appender(folder: Path) -> Callable[[Any], None]:
    path, chain = str(folder / "rows"), b"genesis"
    rows, content, lock = (
        os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND) for name in ("rows", "content", "lock")
    )

    def append(data: Any) -> None:
        nonlocal chain
        envelope = msgspec.json.encode({"salt": os.urandom(16).hex(), "data": data})
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.stat(path)
        os.fstat(content)
        body = f"{time.time_ns()} {sha256(envelope).hexdigest()} {_OTHER_FIELDS}".encode()
        chain = sha256(chain + body).hexdigest()[:32].encode()
        os.write(content, envelope + b"\n")
        os.write(rows, body + chain + b"\n")
        fcntl.flock(lock, fcntl.LOCK_UN)

    return append


def floor(folder: Path) -> BaseCallbackHandler:
    append = _appender(folder)

    class Handler(BaseCallbackHandler):
        def on_tool_start(self, *_: Any, inputs: Any = None, **__: Any) -> None:
            append(inputs)

        def on_tool_end(self, output: Any, **_: Any) -> None:
            append(output)

    return Handler()


def _proxy(folder: Path, command: list[str]) -> None:
    append = _appender(folder)

    def relay(source: Any, target: Any) -> None:
        with target:
            for frame in source:
                append(msgspec.json.decode(frame))
                target.write(frame)
                target.flush()

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        threading.Thread(target=relay, args=[sys.stdin.buffer, server.stdin]).start()
        relay(server.stdout, sys.stdout.buffer)


if __name__ == "__main__":
    _proxy(Path(sys.argv[1]), sys.argv[2:])
