"""A recorder's options and its price table.

Each option comes from its argument, or else from its environment variable, or else has a default.
"""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.ledger.canonical import storable
from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError

Durability = Literal["disk", "os"]
OnFailure = Literal["raise", "continue"]
PriceTable = str | os.PathLike[str] | Mapping[str, Mapping[str, float]]

MAX_LABEL_CHARACTERS = 1024

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")

# These are all the variables that this package reads. A test compares the list with the source.
VARIABLES = (
    "ARCAEON_AGENT_VERSION",
    "ARCAEON_ARCHIVE_EVERY_SECONDS",
    "ARCAEON_BASE_URL",
    "ARCAEON_CALENDARS",
    "ARCAEON_CAPABILITY_VERSION",
    "ARCAEON_CONTENT",
    "ARCAEON_CONTENT_KEY",
    "ARCAEON_CONTENT_PUBLIC_KEY",
    "ARCAEON_DATABASE_WAIT_SECONDS",
    "ARCAEON_DURABILITY",
    "ARCAEON_FEED_EVERY_SECONDS",
    "ARCAEON_FEED_HEADERS",
    "ARCAEON_INBOX_KEY",
    "ARCAEON_MAX_REQUEST_BYTES",
    "ARCAEON_NAMESPACE",
    "ARCAEON_ON_FAILURE",
    "ARCAEON_POLICY",
    "ARCAEON_PRICES",
    "ARCAEON_PRINCIPAL",
    "ARCAEON_REDACT",
    "ARCAEON_REQUIRE",
    "ARCAEON_RUN",
    "ARCAEON_SEAL_EVERY_SECONDS",
    "ARCAEON_SIGNING_KEY",
    "ARCAEON_STORE",
    "ARCAEON_SUBJECT_KEY",
    "ARCAEON_TIME_SOURCE",
    "ARCAEON_TSA",
    "ARCAEON_TZ",
    "ARCAEON_UPSTREAM_TOKEN",
    "ARCAEON_VERIFY_BUDGET_BYTES",
    "ARCAEON_VERIFY_EVERY_SECONDS",
    "ARCAEON_WITNESS",
    "ARCAEON_WITNESS_EVERY_ROWS",
    "ARCAEON_WITNESS_EVERY_SECONDS",
    "ARCAEON_WITNESS_FOLDER",
    "ARCAEON_WITNESS_KEY",
)
# These belong to the `arcaeon` package, to our collector example, and to Kubernetes, which sets variables for
# each Service, such as one named `arcaeon-witness`.
_VARIABLES_OF_OTHERS = re.compile(
    r"ARCAEON_(KEY|HOME|JOURNAL|CALL_RECORD|OFFERS_FILE|(BALLOT|CONNECT|LEDGER|LICENSE|SEALED|VET)_\w+"
    r"|RECEIVER_(KEY|URL)|(\w+_)?(SERVICE_HOST|PORT(_\w+)?))"
)

logger = logging.getLogger("arcaeon_instrument")
_warned_of: set[str] = set()


class Options(NamedTuple):
    principal: str | None
    capability_version: str | None
    agent_version: str | None
    time_source: str
    durable: bool
    fails_closed: bool  # If True, a tool does not run unless its start was recorded.
    content: bool
    require: tuple[str, ...] = ()  # A call that lacks one of these values is refused.

    def principal_in(self, given: str | None, namespace: str) -> str:
        """Return the principal of a call in `namespace` whose scope names `given`."""
        return given or self.principal or f"agent://{namespace}"


def from_environment(option: str) -> str | None:
    """Return the value of the option's `ARCAEON_` variable, or None if that is unset or empty."""
    return os.environ.get(f"ARCAEON_{option.upper()}", "").strip() or None


def unknown_variables() -> dict[str, str | None]:
    """Return each variable that looks like ours but that nothing reads, with the name that may be meant."""
    unknown: dict[str, str | None] = {}
    for name in sorted(name for name in os.environ if name[:2].upper() == "AR"):
        if name in VARIABLES or _VARIABLES_OF_OTHERS.fullmatch(name):
            continue
        with forks.postponed():
            from difflib import get_close_matches
        prefix, _, rest = name.upper().partition("_")
        if get_close_matches(prefix, ["ARCAEON"], cutoff=0.8):
            meant = get_close_matches(f"ARCAEON_{rest}", VARIABLES, n=1, cutoff=0.8)
            unknown[name] = meant[0] if meant else None
    return unknown


def warn_of_unknown_variables() -> None:
    """Log one warning for each misspelt variable. Its value is left out, because it may be a key."""
    for name, meant in unknown_variables().items():
        if name not in _warned_of:
            _warned_of.add(name)
            question = f" Did you mean {meant}?" if meant else ""
            logger.warning("%r is not a setting of arcaeon-instrument, so it is ignored.%s", name, question)


def default_namespace() -> str:
    return from_environment("namespace") or "default"


def resolve_options(
    principal: str | None,
    capability_version: str | None,
    agent_version: str | None,
    time_source: str | None,
    durability: str | None,
    on_failure: str | None,
    content: bool | None,
    require: str | Iterable[str] | None = None,
) -> Options:
    """Check the options that were given, and fill in those that are None."""
    if content is None:
        content = _choice("content", None, _ON + _OFF) in _ON
    elif not isinstance(content, bool):
        raise InvalidTypeError(f"content must be True or False, not {content!r}")
    return Options(
        principal=_label("principal", principal),
        capability_version=_label("capability_version", capability_version),
        agent_version=_label("agent_version", agent_version),
        time_source=_label("time_source", time_source) or "local",
        durable=_choice("durability", durability, ("disk", "os")) == "disk",
        fails_closed=_choice("on_failure", on_failure, ("raise", "continue")) == "raise",
        content=content,
        require=_required(require),
    )


def _required(given: str | Iterable[str] | None) -> tuple[str, ...]:
    if given is None:
        given = (from_environment("require") or "").replace(",", " ").split()
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    return tuple(_choice("require", str(name), ("subject", "namespace", "on_behalf_of")) for name in names)


def checked_label(option: str, value: object) -> str:
    """Return `value` as text that can be stored. Raise if it is not text, or is too long."""
    if not isinstance(value, str):
        raise InvalidTypeError(f"{option} must be text, not {type(value).__name__}")
    if len(value) > MAX_LABEL_CHARACTERS:
        raise InvalidInputError(f"{option} is longer than {MAX_LABEL_CHARACTERS} characters")
    return storable(str.__str__(value))  # A member of a `str` enum gives its value, not its name.


def _label(option: str, given: str | None) -> str | None:
    value = from_environment(option) if given is None else given
    return None if value is None else checked_label(option, value)


def _choice(option: str, given: str | None, choices: tuple[str, ...]) -> str:
    """Return one of `choices`. The first is the default."""
    value = (from_environment(option) or choices[0]).lower() if given is None else given
    if value not in choices:
        source = f"ARCAEON_{option.upper()}" if given is None else option
        raise InvalidInputError(f"{source} is {value!r}; use one of: {', '.join(choices)}")
    return value


# The user supplies all prices, because built-in ones would soon be out of date.

_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Price(msgspec.Struct, forbid_unknown_fields=True):
    """A model's prices for a million tokens. A cached token without a price of its own counts as input."""

    input: _Amount
    output: _Amount
    cache_read: _Amount | None = None
    cache_creation: _Amount | None = None

    def of(self, usage: Mapping[str, Any]) -> float:
        """Return the cost of one model call. Its `input_tokens` include the cached ones."""
        total = usage.get("input_tokens", 0) * self.input + usage.get("output_tokens", 0) * self.output
        cached = usage.get("input_token_details") or {}
        for kind, price in (("cache_read", self.cache_read), ("cache_creation", self.cache_creation)):
            if price is not None:
                total += (cached.get(kind) or 0) * (price - self.input)
        return float(total / 1e6)


def read_prices(table: PriceTable | None) -> dict[str, Price]:
    """Return the prices by model name, from a mapping or from the path of a TOML file."""
    try:
        if table is not None and not isinstance(table, Mapping):
            with forks.postponed():
                import tomllib
            table = tomllib.loads(Path(table).read_text("utf-8-sig"))
        return msgspec.convert(table or {}, dict[str, Price])
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise InvalidInputError(
            f"the price table cannot be used ({error}); each model is a table with `input` and `output`, "
            'and a name with a dot needs quotes: ["gpt-4.1"]'
        ) from None
