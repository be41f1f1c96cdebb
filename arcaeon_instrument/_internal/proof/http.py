"""The HTTP client for witnesses and timestamp services.

A `Connection` bounds the time and the size of every answer. It also obeys `Retry-After`, because public
services block clients that do not.
"""

import codecs
import re
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.forks import reset_after_fork
from arcaeon_instrument.errors import InvalidInputError, WitnessError

if TYPE_CHECKING:
    import httpx

TIMEOUT_SECONDS = 10.0
MAX_ANSWER_BYTES = 8 << 20
DEFAULT_PAUSE_SECONDS = 60.0  # This applies after a 429 that does not say how long to wait.
LONGEST_PAUSE_SECONDS = 86_400.0


class Unavailable(WitnessError):
    """The whole service is down or overloaded, so it is no use to send it other requests now."""


class Answer(NamedTuple):
    status: int
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode("utf-8", "replace")

    def json(self, shape: Any = dict) -> Any:
        """Decode the body as the given type. Raises `WitnessError` if it is anything else."""
        try:
            return msgspec.json.decode(self.body, type=shape)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise WitnessError(f"its answer is not what a witness gives ({error})") from None

    def unexpected(self) -> WitnessError:
        """Return the error to raise when the caller has no use for this status."""
        message = f"it answered {self.status}: {self.text[:200].strip()}"
        if self.status in (401, 403):
            message += "; set ARCAEON_WITNESS_KEY to a key for this namespace"
        return Unavailable(message) if self.status >= 500 else WitnessError(message)


class Connection:
    """Sends requests to one service. `key` is a bearer key. Threads and forks may share a connection."""

    def __init__(self, url: str, key: str | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.netloc or "@" in parts.netloc or parts.query:
            raise InvalidInputError(
                "the URL of a witness or timestamp service must be http(s)://, with no password or query"
            )
        if key and not (key.isascii() and key.isprintable()):
            raise InvalidInputError("a witness's key must be one line of ASCII")
        self.url = url.rstrip("/")
        self._headers = {"Accept-Encoding": "identity"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._timeout = timeout
        self.clock_offset: float | None = None  # Our clock was this many seconds ahead of the last answer's.
        self._paused_until = 0.0
        self._why_paused = ""
        # httpx is slow to import, so only a program that names a service pays for it. Everything that a
        # request needs is imported here, because a fork during an exporter's import would hang the child.
        with forks.postponed():
            import httpx

            codecs.lookup("idna")
            self._tls = httpx.create_ssl_context()
            self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        import httpx

        # No socket is kept between requests, so none is left open or shared with a forked child.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._client = httpx.Client(
            headers=self._headers, timeout=self._timeout, limits=limits, verify=self._tls
        )

    def request(self, method: str, path: str, **options: Any) -> Answer:
        """Send a request and return its answer.

        Raises `Unavailable` if there is no answer, or if the service asks for a pause. During such a pause
        it raises at once and sends nothing.
        """
        import httpx

        if time.monotonic() < self._paused_until:
            raise Unavailable(self._why_paused)
        deadline = time.monotonic() + 3 * self._timeout
        body = bytearray()
        try:
            with self._client.stream(method, self.url + path, **options) as response:
                if date := _parse_date(response.headers.get("Date", "")):
                    self.clock_offset = time.time() - date.timestamp()
                self._pause_if_asked(response)
                for chunk in response.iter_raw():
                    body += chunk
                    if len(body) > MAX_ANSWER_BYTES or time.monotonic() > deadline:
                        raise Unavailable("its answer is too long or too slow")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unavailable(f"it could not be reached ({type(error).__name__}: {error})") from None
        return Answer(response.status_code, bytes(body))

    def _pause_if_asked(self, response: "httpx.Response") -> None:
        if response.status_code not in (429, 503):
            return
        seconds = _retry_after(response.headers)
        if seconds is None and response.status_code == 503:
            return
        seconds = DEFAULT_PAUSE_SECONDS if seconds is None else min(max(seconds, 0), LONGEST_PAUSE_SECONDS)
        self._why_paused = f"it answered {response.status_code}, so it is left alone for {seconds:,.0f} s"
        self._paused_until = time.monotonic() + seconds
        raise Unavailable(self._why_paused)


def _retry_after(headers: "httpx.Headers") -> float | None:
    """Return the seconds that `Retry-After` asks for (RFC 9110, section 10.2.3), or None if it does not."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch("[0-9]+", value):
        return float(value)
    until = _parse_date(value)
    if until is None:
        return None
    # The server's own `Date` is the better starting point, since its clock may differ from ours.
    now = _parse_date(headers.get("Date", "")) or datetime.now(UTC)
    return (until - now).total_seconds()


def _parse_date(text: str) -> datetime | None:
    from email.utils import parsedate_to_datetime  # httpx has already imported this.

    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC)
