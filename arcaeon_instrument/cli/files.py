"""Writing a command's output to a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from arcaeon_instrument.store.files import BINARY, PRIVATE_FILE


@contextmanager
def private_output(path: Path) -> Iterator[BinaryIO]:
    """It holds private content, and half of one must not pass for the whole."""
    if path.exists() and not path.is_file():  # a pipe, or /dev/stdout
        with path.open("wb") as stream:
            yield stream
        return
    draft = (target := path.resolve()).with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, PRIVATE_FILE), "wb") as file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
