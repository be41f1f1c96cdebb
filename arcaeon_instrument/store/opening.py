"""Which store a location names."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from arcaeon_instrument import forks
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.store.folder import FolderStore
from arcaeon_instrument.store.protocol import Store

DEFAULT_STORE = "agent-audit"

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]{1,30}):(?://|/(?=.*@))")  # a Path has only one of the slashes
_QUOTED = re.compile(r"""(["'])(.*)\1""")  # as an --env-file leaves a value
_KEYWORDS = re.compile(r"(?:^|\s)(?:password|dbname)\s*=")


def open_store(location: str | os.PathLike[str] | None = None) -> Store:
    """Touches nothing: a store is made by its first row. A URL may hold a password, so none is quoted."""
    text = os.fspath(location or os.environ.get("ARCAEON_STORE") or DEFAULT_STORE)
    if _KEYWORDS.search(text):
        raise InvalidInputError("write a database's settings as a URL: postgresql://user@host/name")
    if not _URL.search(text):
        return FolderStore(Path(text).expanduser())
    text = quoted[2] if (quoted := _QUOTED.fullmatch(text.strip())) else text.strip()
    if not (url := _URL.match(text)):
        raise InvalidInputError("a store's URL starts with postgresql://, and this has something before that")
    if url[1].lower().partition("+")[0] not in ("postgresql", "postgres"):
        raise InvalidInputError(f"a store is a folder or a postgresql:// URL, not {url[1]}://")
    if not find_spec("psycopg"):
        raise InvalidInputError("a database needs an extra: pip install 'arcaeon-instrument[postgres]'")
    with forks.postponed():
        from arcaeon_instrument.store.postgres.store import PostgresStore

    return PostgresStore(f"postgresql://{text[url.end() :].strip()}")


def is_url(text: str) -> bool:
    return bool(_URL.search(text) or _KEYWORDS.search(text))
