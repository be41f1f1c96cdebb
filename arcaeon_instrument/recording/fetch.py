"""Reading a URL whole, within a size and a time."""

import codecs
import time
from hashlib import sha256

import httpx

from arcaeon_instrument import forks
from arcaeon_instrument.errors import FetchError, InvalidInputError
from arcaeon_instrument.ledger.canonical import Row

TIMEOUT_SECONDS = 30.0
DEADLINE_SECONDS = 300.0

codecs.lookup("idna")  # now, since the first request would import it, and a fork might come meanwhile


def digest_of_url(url: str, shown: str, cap: int) -> tuple[str, Row]:
    """The body's SHA-256, and what the server said of it. Messages name the URL as `shown`."""
    digest, length = sha256(), 0
    deadline = time.monotonic() + DEADLINE_SECONDS
    # The bytes as sent: nothing is inflated, so the cap bounds the memory too.
    headers = {"Accept-Encoding": "identity"}
    try:
        with forks.postponed():  # the first client imports its transport
            client = httpx.Client(follow_redirects=True, timeout=TIMEOUT_SECONDS)
        with client, client.stream("GET", url, headers=headers) as response:
            if not response.is_success:
                raise FetchError(f"{shown} answered {response.status_code} {response.reason_phrase}")
            for chunk in response.iter_raw():
                length += len(chunk)
                if length > cap:
                    raise InvalidInputError(f"{shown} is longer than fetch_cap ({cap} bytes)")
                if time.monotonic() > deadline:
                    raise FetchError(f"{shown} took more than {DEADLINE_SECONDS:g} s")
                digest.update(chunk)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise FetchError(f"{shown} could not be read whole: {type(error).__name__}: {error}") from None
    return digest.hexdigest(), {
        "http_status": response.status_code,
        "content_type": response.headers.get("content-type"),
        "content_length": length,
        "final_url": str(response.url),
    }
