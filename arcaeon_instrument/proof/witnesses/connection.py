"""Talking to one witness over HTTP, within a time and a size."""

import codecs
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx
import msgspec

from arcaeon_instrument.errors import InvalidInputError, WitnessError
from arcaeon_instrument.forks import reset_after_fork

TIMEOUT_SECONDS = 10.0
MAX_ANSWER_BYTES = 8 << 20

codecs.lookup("idna")  # now, since the first request would import it, and a fork might come meanwhile


class Answer(NamedTuple):
    status: int
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode("utf-8", "replace")

    def json(self, shape: Any = dict) -> Any:
        try:
            return msgspec.json.decode(self.body, type=shape)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise WitnessError(f"its answer is not what a witness gives ({error})") from None

    def unexpected(self) -> WitnessError:
        hint = "; set ARCAEON_WITNESS_KEY to a key for this namespace" if self.status in (401, 403) else ""
        return WitnessError(f"it answered {self.status}: {self.text[:200].strip()}{hint}")


class Connection:
    def __init__(self, url: str, key: str | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.netloc or "@" in parts.netloc or parts.query:
            raise InvalidInputError(
                "the URL of a witness or timestamp service is http(s)://, with no password or query"
            )
        if key and not (key.isascii() and key.isprintable()):
            raise InvalidInputError("a witness's key is one line of ASCII")
        self.url = url.rstrip("/")
        self._headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._timeout = timeout
        # Now, not on an exporter's thread: a fork in the middle of an import would hang its child.
        self._tls = httpx.create_ssl_context()
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        # No connection is kept, so none is left open or shared with a fork.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._client = httpx.Client(
            headers=self._headers, timeout=self._timeout, limits=limits, verify=self._tls
        )

    def request(self, method: str, path: str, **options: Any) -> Answer:
        deadline, body = time.monotonic() + 3 * self._timeout, bytearray()
        try:
            with self._client.stream(method, self.url + path, **options) as response:
                for chunk in response.iter_raw():
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES or time.monotonic() > deadline:
                        raise WitnessError("its answer is too long or too slow")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise WitnessError(f"it could not be reached ({type(error).__name__}: {error})") from None
        return Answer(response.status_code, bytes(body))
