"""Reading a call policy from TOML, and judging a call by it.

A policy has `allow` and `deny` rules for principals and tools. An `allow` rule may also pin the tool's
schema, and set `limits` on its arguments. `CallPolicy.judge` is for a call as it happens. `judge_recorded` is
for a call from a ledger, whose arguments may have been masked, cut or erased.
"""

import os
import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import msgspec

from arcaeon_instrument._internal import forks
from arcaeon_instrument._internal.ledger.canonical import digest_bytes, is_fingerprint
from arcaeon_instrument._internal.ledger.names import any_matches
from arcaeon_instrument.errors import InvalidInputError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.policy.limits import Limits

MAX_POLICY_BYTES = 1 << 20
UNKNOWN: Any = object()  # This stands for arguments that nobody saw.

_NOT_KNOWN = "its arguments are not known"
_OBSCURED = "its arguments are masked or cut"
_PLACEHOLDERS = ("[masked:", "<not recorded", "<cycle>", " that cannot be printed>")

# The time and memory that tomllib needs grow with the square of the number of parts in a key.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")

_Label = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
_Patterns = Annotated[list[_Label], msgspec.Meta(min_length=1)] | _Label
_Hash = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]


class Verdict(NamedTuple):
    """What a policy says about a call, by which rule, and why. `why` never quotes an argument."""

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
        self.principals = _listed(rule.principals)
        self.tools = _listed(rule.tools)
        self.allows = Verdict("allowed", self.name)
        self.pinned = _listed(getattr(rule, "schema_hash", None))
        self.limits: Limits | None = None
        if schema := getattr(rule, "arguments", None):
            with forks.postponed():
                from arcaeon_instrument._internal.policy import (
                    limits,  # It would be most of a hook's start-up time.
                )

            self.limits = limits.Limits(schema, f"{place}: arguments")

    def covers(self, principal: str, tool: str) -> bool:
        return any_matches(self.tools, tool) and any_matches(self.principals, principal)

    def judge(self, schema_hash: str | None, arguments: Any, is_obscured: Callable[[Any], bool]) -> Verdict:
        """Return what this `allow` rule says about a call that it covers."""
        if self.pinned and schema_hash not in self.pinned:
            why = f"the tool's schema is {schema_hash or 'not known'}, which is not the pinned one"
            return Verdict("denied", self.name, why)
        if self.limits is None:
            return self.allows
        if arguments is UNKNOWN:
            return Verdict("unknown", self.name, _NOT_KNOWN)
        if self.limits.are_met_by(arguments):
            return Verdict("unknown", self.name, _OBSCURED) if is_obscured(arguments) else self.allows
        for why, value in self.limits.breaches(arguments):
            if not is_obscured(value):
                return Verdict("denied", self.name, why)
        return Verdict("unknown", self.name, _OBSCURED)


class CallPolicy:
    """Says which calls may run. A call that no rule allows is denied, and `deny` wins over `allow`."""

    def __init__(self, text: str, source: str) -> None:
        with forks.postponed():
            import tomllib

        self.text = text
        self.digest = digest_bytes(text.encode())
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
        self.version = str(file.version)
        self.enforces = file.mode == "enforce"
        self._rules_for = lru_cache(maxsize=4096)(self._find_rules)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "CallPolicy":
        try:
            with Path(path).expanduser().open(encoding="utf-8-sig") as file:
                text = file.read(MAX_POLICY_BYTES + 1)
        except OSError as error:
            raise InvalidInputError(f"the policy {path} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InvalidInputError(f"the policy {path} is not UTF-8 text; save it as UTF-8") from None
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
        """Return the verdict on a call. Raise ValueError if a limit applies to a value that is not JSON.

        `is_obscured` says whether some part of a value is no longer as it was passed.
        """
        rules = self._rules_for(principal, tool)
        if isinstance(rules, Verdict):
            return rules
        first_denial = unknown = None
        for rule in rules:
            verdict = rule.judge(schema_hash, arguments, is_obscured)
            if verdict.verdict == "allowed":
                return verdict
            if verdict.verdict == "unknown":
                unknown = verdict
            elif first_denial is None:
                first_denial = verdict
        return unknown or first_denial or Verdict("denied", None)

    def _find_rules(self, principal: str, tool: str) -> list[_Rule] | Verdict:
        """Return the `allow` rules that cover a call, or the denial if its arguments do not matter."""
        for rule in self._deny:
            if rule.covers(principal, tool):
                return Verdict("denied", rule.name, "it is on a deny list")
        allowing = [rule for rule in self._allow if rule.covers(principal, tool)]
        return allowing or Verdict("denied", None, "no rule allows this principal to call it")


def judge_recorded(
    policy: CallPolicy, principal: str, tool: str, schema: str | None, arguments: Any
) -> Verdict:
    """Judge a call by its record. The verdict is "allowed" only if the arguments are as they were passed."""
    if is_fingerprint(arguments):
        arguments = UNKNOWN
    verdict = policy.judge(principal, tool, schema, arguments, _is_obscured)
    if verdict.verdict == "allowed" and arguments is UNKNOWN:
        return Verdict("unknown", verdict.rule, _NOT_KNOWN)
    if verdict.verdict == "allowed" and _is_obscured(arguments):
        return Verdict("unknown", verdict.rule, _OBSCURED)
    return verdict


def _is_obscured(value: Any) -> bool:
    if type(value) is dict:
        return is_fingerprint(value) or any(map(_is_obscured, (*value, *value.values())))
    if type(value) is list:
        return any(map(_is_obscured, value))
    return type(value) is str and any(each in value for each in _PLACEHOLDERS)


def _cause(error: Exception, text: str) -> str:
    """Explain why the policy `text` could not be read, with advice for the usual mistakes."""
    why = str(error).replace("$.", "").replace("got `date` - at `version`", "but `version` lacks quotes")
    if why.endswith("at `mode`"):
        return f'{why}; write "enforce" or "observe"'
    # Pasted text brings curly quotes and no-break spaces, which look right in an editor.
    if at := re.search(r"\(at line (\d+), column (\d+)\)$", why):
        line = text.split("\n")[int(at[1]) - 1]
        column = int(at[2])
        found = line[column - 1 : column]
        if not found.isascii():
            return f"{why}, where it has U+{ord(found):04X} {unicodedata.name(found, '')}".rstrip()
    return why


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []
