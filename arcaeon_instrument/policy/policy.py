"""Reading a policy, and judging a call by it."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import msgspec

from arcaeon_instrument import forks
from arcaeon_instrument.errors import InvalidInputError
from arcaeon_instrument.ledger.digests import digest_bytes

if TYPE_CHECKING:
    from arcaeon_instrument.policy.limits import Limits

MAX_POLICY_BYTES = 1 << 20
UNKNOWN: Any = object()  # arguments that nobody saw
NOT_KNOWN, OBSCURED = "its arguments are not known", "its arguments are masked or cut"

# tomllib's time and memory grow with the square of a key's parts.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")

_Label = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
_Patterns = Annotated[list[_Label], msgspec.Meta(min_length=1)] | _Label
_Hash = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]


class Verdict(NamedTuple):
    verdict: Literal["allowed", "denied", "unknown"]
    rule: str | None
    why: str = ""


class _Deny(msgspec.Struct, forbid_unknown_fields=True):
    principals: _Patterns
    tools: _Patterns
    name: _Label | None = None


class _Allow(_Deny):
    arguments: dict[str, Any] | None = None
    schema_hash: _Hash | list[_Hash] | None = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: _Label | int
    mode: Literal["enforce", "observe"] = "enforce"
    allow: list[Any] = []
    deny: list[Any] = []


class _Rule:
    def __init__(self, written: Any, kind: type[_Deny], place: str) -> None:
        try:
            rule = msgspec.convert(written, kind)
        except msgspec.ValidationError as error:
            raise InvalidInputError(f"{place}: {str(error).replace('$.', '')}") from None
        self.name = rule.name or place
        self.principals, self.tools = _listed(rule.principals), _listed(rule.tools)
        self.allows = Verdict("allowed", self.name)
        self.pinned = _listed(getattr(rule, "schema_hash", None))
        self.limits: Limits | None = None
        if schema := getattr(rule, "arguments", None):
            with forks.postponed():
                from arcaeon_instrument.policy import limits  # most of a hook's start-up time

            self.limits = limits.Limits(schema, f"{place}: arguments")

    def covers(self, principal: str, tool: str) -> bool:
        return _any_matches(self.tools, tool) and _any_matches(self.principals, principal)


class CallPolicy:
    """Whatever no rule allows is denied, and a `deny` rule beats any `allow`."""

    def __init__(self, text: str, source: str) -> None:
        self.text, self.digest = text, digest_bytes(text.encode())
        try:
            if _LONG_KEY.search(text):
                raise ValueError("a key has more than 100 dotted parts")
            file = msgspec.convert(tomllib.loads(text), _File)
            self._allow = [_Rule(each, _Allow, f"allow {n}") for n, each in enumerate(file.allow, 1)]
            self._deny = [_Rule(each, _Deny, f"deny {n}") for n, each in enumerate(file.deny, 1)]
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise InvalidInputError(f"the policy {source} cannot be used: {_cause(error, text)}") from None
        names = [rule.name for rule in (*self._allow, *self._deny)]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise InvalidInputError(f"the policy {source} cannot be used: two rules are named {twice!r}")
        self.version, self.enforces = str(file.version), file.mode == "enforce"
        self._rules_for = lru_cache(maxsize=4096)(self._find_rules)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "CallPolicy":
        try:
            with Path(path).expanduser().open(encoding="utf-8-sig") as file:
                text = file.read(MAX_POLICY_BYTES + 1)
        except OSError as error:
            raise InvalidInputError(f"the policy {path} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InvalidInputError(f"the policy {path} is not UTF-8 text; save it as that") from None
        if len(text) > MAX_POLICY_BYTES:
            raise InvalidInputError(f"the policy {path} is larger than {MAX_POLICY_BYTES >> 20} MiB")
        return CallPolicy(text, os.fspath(path))

    def judge(
        self,
        principal: str,
        tool: str,
        schema_hash: str | None,
        arguments: Any,
        is_obscured: Callable[[Any], bool] = lambda _: False,
    ) -> Verdict:
        """`is_obscured` says whether a value has parts that are not as they were passed.

        Raises ValueError if a limit meets a value that is not JSON.
        """
        rules = self._rules_for(principal, tool)
        if isinstance(rules, Verdict):
            return rules
        denial = doubt = None
        for rule in rules:
            if rule.pinned and schema_hash not in rule.pinned:
                why = f"the tool's schema is {schema_hash or 'not known'}, which is not the pinned one"
                denial = denial or Verdict("denied", rule.name, why)
            elif rule.limits is None:
                return rule.allows
            elif arguments is UNKNOWN:
                doubt = Verdict("unknown", rule.name, NOT_KNOWN)
            elif rule.limits.are_met_by(arguments):
                if not is_obscured(arguments):
                    return rule.allows
                doubt = Verdict("unknown", rule.name, OBSCURED)
            elif why := next(
                (why for why, value in rule.limits.breaches(arguments) if not is_obscured(value)), ""
            ):
                denial = denial or Verdict("denied", rule.name, why)
            else:
                doubt = Verdict("unknown", rule.name, OBSCURED)
        return doubt or denial or Verdict("denied", None)

    def _find_rules(self, principal: str, tool: str) -> list[_Rule] | Verdict:
        if denying := next((rule for rule in self._deny if rule.covers(principal, tool)), None):
            return Verdict("denied", denying.name, "it is on a deny list")
        allowing = [rule for rule in self._allow if rule.covers(principal, tool)]
        return allowing or Verdict("denied", None, "no rule allows this principal to call it")


def _cause(error: Exception, text: str) -> str:
    why = str(error).replace("$.", "").replace("got `date` - at `version`", "but `version` lacks quotes")
    if why.endswith("at `mode`"):
        return f'{why}; write "enforce" or "observe"'
    # Pasted text brings curly quotes and no-break spaces, which look right in an editor.
    if at := re.search(r"\(at line (\d+), column (\d+)\)$", why):
        found = text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1]
        if not found.isascii():
            return f"{why}, where it has U+{ord(found):04X} {unicodedata.name(found, '')}".rstrip()
    return why


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _any_matches(patterns: Iterable[str], text: str) -> bool:
    """`*` is the only wildcard."""
    return any(
        fnmatchcase(text, re.sub(r"[?[]", r"[\g<0>]", each)) if "*" in each else each == text
        for each in patterns
    )
