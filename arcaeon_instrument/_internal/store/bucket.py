"""A prefix in an S3 bucket that has Object Lock: adding locked objects, and reading their versions.

A lock protects a version, and not a name. Anyone who may write can still put a newer version over a locked
one, or hide it behind a delete marker. So this module never reads an object by its name alone. It lists the
versions, and reads one by its id. Names and bytes from a bucket are input like any other.
"""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from hashlib import md5
from importlib.util import find_spec
from itertools import groupby
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.ledger.clock import seconds_in
from arcaeon_instrument.errors import BucketError, InvalidInputError

LOCK_MODES = ("compliance", "governance")

_URL = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])((?:/[\w=-][\w.=-]*)*)/?(?:\?(.*))?", re.ASCII)
_LONGEST_URL = 600  # An object's name has at most 1,024 bytes, and ours add up to 300.
_LONGEST_LOCK = timedelta(days=100 * 366)
_PAGE = 1000
_MOST_NAMED = 3

# Numbers in names count down from this one, so that a listing starts with the newest.
_LAST_NUMBER = 10**15 - 1
COUNTDOWN = r"[0-9]{15}"


def countdown(number: int) -> str:
    return f"{_LAST_NUMBER - number:015d}"


def counted_down(text: str) -> int:
    return _LAST_NUMBER - int(text)


class Version(NamedTuple):
    id: str
    stored_at: float  # This is by the provider's clock.
    etag: str
    size: int


class StoredObject(NamedTuple):
    """All that a bucket has under one name. The name does not include the prefix."""

    name: str
    versions: list[Version]  # The oldest comes first. There is none if only a delete marker is left.
    has_delete_marker: bool


class Lock(NamedTuple):
    mode: str
    until: datetime

    def __str__(self) -> str:
        return f"in {self.mode} mode until {self.until:%Y-%m-%d %H:%M} UTC"


class Disturbances:
    """Collects the signs that somebody has deleted or overwritten objects. This package does neither."""

    def __init__(self) -> None:
        self._found: dict[str, list[str]] = {}

    def look_at(self, stored: StoredObject) -> None:
        if stored.has_delete_marker:
            self.add("hidden behind a delete marker", stored.name)
        if len({version.etag for version in stored.versions}) > 1:
            self.add("overwritten with a contradicting version", stored.name)

    def add(self, what: str, name: str) -> None:
        self._found.setdefault(what, []).append(name)

    def phrases(self) -> Iterator[str]:
        """Yield phrases that can follow the bucket's name."""
        for what, names in self._found.items():
            examples = ", ".join(f"{name!a:.200}" for name in names[:_MOST_NAMED])
            more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            yield f"has objects that are {what}: {examples}{more}"


class Bucket:
    """The objects under `s3://BUCKET/PREFIX`. The endpoint and the credentials come from boto3's settings.

    New objects are locked for `lock_for`, or as the URL's `lock-for` says, or else as the bucket's default
    retention says. Nothing is sent until a method needs it.
    """

    def __init__(
        self,
        url: str,
        *,
        lock_for: str | None = None,
        lock_mode: str | None = None,
        without_lock: bool = False,
    ) -> None:
        found = _URL.fullmatch(url) if isinstance(url, str) and len(url) <= _LONGEST_URL else None
        if not found:  # The message does not quote it, because it may hold credentials.
            raise InvalidInputError(
                "write a bucket as s3://BUCKET/PREFIX; BUCKET has 3 to 63 lower-case letters, digits, dots "
                "and hyphens, and each part of PREFIX has only letters, digits and . _ = -"
            )
        settings = dict(parse_qsl(found[3] or "", keep_blank_values=True))
        if settings.keys() - {"lock-for", "lock-mode"}:
            raise InvalidInputError("the only settings in a bucket's URL are lock-for and lock-mode")
        self.url = f"s3://{found[1]}{found[2]}"
        self._name, self._prefix = found[1], f"{found[2]}/"[1:]
        self._period = _period_of(settings.get("lock-for") if lock_for is None else lock_for)
        self._mode = settings.get("lock-mode") if lock_mode is None else lock_mode
        self._without_lock = without_lock
        if self._mode not in (None, *LOCK_MODES):
            raise InvalidInputError(f"a lock's mode is {' or '.join(LOCK_MODES)}")
        if without_lock and (self._period or self._mode):
            raise InvalidInputError("a lock was asked for, and so was going without one; choose")
        if not find_spec("boto3"):
            raise InvalidInputError("a bucket needs an extra: pip install 'arcaeon-instrument[archive]'")
        self._configuration: dict[str, Any] | None = None
        self.after_fork()
        forks.reset_after_fork(self)

    def after_fork(self) -> None:
        self._client: Any = None  # A child must not share its parent's connections.

    @property
    def endpoint(self) -> str:
        """The URL of the server, or an empty string before the first request."""
        return self._client.meta.endpoint_url if self._client else ""

    # Locks

    def has_object_lock(self) -> bool:
        return self._lock_configuration().get("ObjectLockEnabled") == "Enabled"

    def new_lock(self) -> Lock | None:
        """Return the lock that an object gets now. Raise if there can be none, and that was not meant."""
        if self._without_lock:
            return None
        if not self.has_object_lock():
            self._configuration = None  # Its owner may turn Object Lock on before the next attempt.
            raise InvalidInputError(
                f"{self.url} has no Object Lock, so whoever can write to it can also delete the records; "
                "use a bucket that has it, or run `archive --without-lock` if this is meant"
            )
        default = self._lock_configuration().get("Rule", {}).get("DefaultRetention", {})
        period = self._period or timedelta(days=default.get("Days") or 366 * (default.get("Years") or 0))
        if not period:
            self._configuration = None
            raise InvalidInputError(
                f"{self.url} has no default retention, so say how long to lock new objects: "
                "give `archive` --lock-for PERIOD, or add ?lock-for=PERIOD to the URL"
            )
        mode = self._mode or default.get("Mode", "compliance").lower()
        return Lock(mode, datetime.now(UTC).replace(microsecond=0) + period + timedelta(seconds=1))

    def lock_on(self, name: str, version: Version) -> Lock | None:
        """Return the lock that a version has, even if it has run out."""
        answer = self._about("head_object", name, version)
        mode, until = answer.get("ObjectLockMode"), answer.get("ObjectLockRetainUntilDate")
        return Lock(mode.lower(), until) if mode and until else None

    def _lock_configuration(self) -> dict[str, Any]:
        if self._configuration is None:
            absent = "ObjectLockConfigurationNotFoundError"
            answer = self._request("get_object_lock_configuration", expected=[absent])
            self._configuration = answer.get("ObjectLockConfiguration", {})
        return self._configuration

    # Writing

    def add(self, name: str, data: bytes, metadata: Mapping[str, str] | None = None) -> bool:
        """Store a locked object, whole or not at all. Return False if the name is taken."""
        locking = {}
        if lock := self.new_lock():
            locking = {"ObjectLockMode": lock.mode.upper(), "ObjectLockRetainUntilDate": lock.until}
        answer = self._request(
            "put_object",
            expected=["PreconditionFailed", "ConditionalRequestConflict"],
            Key=self._prefix + name,
            Body=data,
            # Object Lock requires a checksum, and this is the one that every provider knows.
            ContentMD5=b64encode(md5(data, usedforsecurity=False).digest()).decode(),
            IfNoneMatch="*",
            Metadata=dict(metadata or {}),
            **locking,
        )
        return bool(answer)

    # Reading

    def objects(self, under: str, *, first_page: int = _PAGE) -> Iterator[StoredObject]:
        """Yield the objects whose names start like this, in the order of their names.

        A caller that needs only the first one can ask for a small first page.
        """
        entries = (entry for page in self._pages(under, first_page) for entry in _entries_of(page))
        for key, of_key in groupby(entries, lambda entry: entry[0]):
            newest_first = [version for _, version in of_key]
            versions = [version for version in reversed(newest_first) if version]
            yield StoredObject(key.removeprefix(self._prefix), versions, None in newest_first)

    def folders(self, under: str) -> list[str]:
        """Return the next part of each name that starts like this and has more parts."""
        found = (
            each["Prefix"].removeprefix(self._prefix + under).removesuffix("/")
            for page in self._pages(under, _PAGE, Delimiter="/")
            for each in page.get("CommonPrefixes", ())
        )
        return list(dict.fromkeys(found))

    def metadata(self, name: str, version: Version) -> dict[str, str]:
        found = self._about("head_object", name, version).get("Metadata", {})
        return {key.lower(): value for key, value in found.items()}

    def read(self, name: str, version: Version, most: int) -> bytes | None:
        """Return a version's bytes, or None if there are more than `most`."""
        answer = self._about("get_object", name, version)
        with self._own_errors(), closing(answer["Body"]) as body:
            return body.read() if answer.get("ContentLength", most + 1) <= most else None

    def _about(self, operation: str, name: str, version: Version) -> dict[str, Any]:
        return self._request(operation, Key=self._prefix + name, VersionId=version.id)

    def _pages(self, under: str, size: int, **more: str) -> Iterator[dict[str, Any]]:
        after: dict[str, str] = {}
        while True:
            page = self._request(
                "list_object_versions", Prefix=self._prefix + under, MaxKeys=size, **after, **more
            )
            yield page
            if not page.get("IsTruncated"):
                return
            markers = {name: page.get(f"Next{name}") for name in ("KeyMarker", "VersionIdMarker")}
            following = {name: marker for name, marker in markers.items() if marker}
            if not following or following == after:
                raise BucketError(f"{self.url} gave only a part of a listing, and no way to get the rest")
            after, size = following, _PAGE

    def _request(
        self, operation: str, *, expected: Sequence[str] = (), **parameters: object
    ) -> dict[str, Any]:
        """Return the answer to one request. It is empty if the request failed with an `expected` code."""
        with self._own_errors(expected):
            self._client = self._client or _new_client()
            answer: dict[str, Any] = getattr(self._client, operation)(Bucket=self._name, **parameters)
            return answer
        return {}

    @contextmanager
    def _own_errors(self, expected: Sequence[str] = ()) -> Iterator[None]:
        with forks.postponed():
            from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except ClientError as error:
            if error.response.get("Error", {}).get("Code") not in expected:
                raise BucketError(f"{self.url} refused: {error}") from None
        except (BotoCoreError, ValueError) as error:
            raise BucketError(f"{self.url} could not be used: {error}") from None


def _period_of(lock_for: str | None) -> timedelta | None:
    if lock_for is None:
        return None
    period = timedelta(seconds=min(seconds_in(str(lock_for)), _LONGEST_LOCK.total_seconds() + 1))
    if not timedelta(0) < period <= _LONGEST_LOCK:
        raise InvalidInputError("a lock lasts for more than no time, and for at most 100 years")
    return period


def _new_client() -> Any:
    # boto3 is slow to import, and goes on importing while it makes a client.
    with forks.postponed():
        import boto3
        from botocore.config import Config

        config = Config(
            connect_timeout=10,
            retries={"mode": "standard"},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        # The default session belongs to the application, and threads may not share it.
        return boto3.session.Session().client("s3", config=config)


def _entries_of(page: dict[str, Any]) -> list[tuple[str, Version | None]]:
    """Return a page's names in order, each with a version or with None for a delete marker.

    The versions of a name stay in the order of the listing, newest first. Their times are too coarse to sort.
    """
    entries: list[tuple[str, Version | None]] = [
        (
            each["Key"],
            Version(each["VersionId"], each["LastModified"].timestamp(), each["ETag"], each["Size"]),
        )
        for each in page.get("Versions", ())
    ]
    entries += ((each["Key"], None) for each in page.get("DeleteMarkers", ()))
    return sorted(entries, key=lambda entry: entry[0])
