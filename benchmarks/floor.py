"""The least that the format asks of a handler: for each of two rows, lock, look, hash and write.

It masks nothing, checks nothing and handles no failure.
"""

import fcntl
import os
import time
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from langchain_core.callbacks import BaseCallbackHandler

_OTHER_FIELDS = "x" * 400  # brings a row to its real size


def floor(folder: Path) -> BaseCallbackHandler:
    path = str(folder / "rows")
    rows, content, lock = (
        os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND) for name in ("rows", "content", "lock")
    )

    class Handler(BaseCallbackHandler):
        chain = b"genesis"

        def on_tool_start(self, *_: Any, inputs: Any = None, **__: Any) -> None:
            self.append(inputs)

        def on_tool_end(self, output: Any, **_: Any) -> None:
            self.append(output)

        def append(self, data: Any) -> None:
            envelope = msgspec.json.encode({"salt": os.urandom(16).hex(), "data": data})
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.stat(path)
            os.fstat(content)
            body = f"{time.time_ns()} {sha256(envelope).hexdigest()} {_OTHER_FIELDS}".encode()
            self.chain = sha256(self.chain + body).hexdigest()[:32].encode()
            os.write(content, envelope + b"\n")
            os.write(rows, body + self.chain + b"\n")
            fcntl.flock(lock, fcntl.LOCK_UN)

    return Handler()
