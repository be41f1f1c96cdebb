"""A recorder's plain options. Each comes from its argument, else its environment variable, else a default."""

import os
from typing import Literal, NamedTuple

from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError
from arcaeon_instrument.ledger.texts import storable

Durability = Literal["disk", "os"]
OnFailure = Literal["raise", "continue"]

MAX_LABEL_CHARACTERS = 1024
_SWITCH = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


class Options(NamedTuple):
    principal: str | None
    capability_version: str | None
    time_source: str
    durable: bool
    fails_closed: bool
    content: bool

    def principal_in(self, given: str | None, namespace: str) -> str:
        return given or self.principal or f"agent://{namespace}"


def from_environment(option: str) -> str | None:
    return os.environ.get(f"ARCAEON_{option.upper()}", "").strip() or None


def resolve_options(
    principal: str | None,
    capability_version: str | None,
    time_source: str | None,
    durability: str | None,
    on_failure: str | None,
    content: bool | None,
) -> Options:
    if content is not None and not isinstance(content, bool):
        raise InvalidTypeError(f"content is True or False, not {content!r}")
    return Options(
        principal=_label("principal", principal),
        capability_version=_label("capability_version", capability_version),
        time_source=_label("time_source", time_source) or "local",
        durable=_choice("durability", durability, ("disk", "os")) == "disk",
        fails_closed=_choice("on_failure", on_failure, ("raise", "continue")) == "raise",
        content=_SWITCH[_choice("content", None, tuple(_SWITCH))] if content is None else content,
    )


def checked_label(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidTypeError(f"{option} is text, not {type(value).__name__}")
    if len(value) > MAX_LABEL_CHARACTERS:
        raise InvalidInputError(f"{option} is longer than {MAX_LABEL_CHARACTERS} characters")
    return storable(str.__str__(value))


def _label(option: str, given: str | None) -> str | None:
    value = from_environment(option) if given is None else given
    return None if value is None else checked_label(option, value)


def _choice(option: str, given: str | None, choices: tuple[str, ...]) -> str:
    value = (from_environment(option) or choices[0]).lower() if given is None else given
    if value not in choices:
        source = f"ARCAEON_{option.upper()}" if given is None else option
        raise InvalidInputError(f"{source} is {value!r}; use one of: {', '.join(choices)}")
    return value
