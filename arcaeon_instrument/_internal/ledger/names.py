"""Namespaces, and the names of their ledgers.

A namespace writes to one ledger at a time. When that ledger is closed or damaged, the next generation follows
it.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from arcaeon_instrument.errors import InvalidInputError

_NAMESPACE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_LEDGER = re.compile(rf"({_NAMESPACE.pattern})(?:@([2-9]|[1-9][0-9]{{1,8}}))?")


def checked_namespace(namespace: object) -> str:
    """Return the namespace, or raise `InvalidInputError` if it is not a valid one."""
    if not isinstance(namespace, str) or not _NAMESPACE.fullmatch(namespace):
        raise InvalidInputError(
            f"{namespace!r:.80} is not a namespace: use 1 to 64 letters, digits, '.', '_' or '-', "
            "starting with a letter or a digit"
        )
    return namespace


def any_matches(patterns: Iterable[str], text: str) -> bool:
    """Return whether a pattern matches `text`. `*` is the only wildcard, in policies and in filters."""
    return any(
        fnmatchcase(text, re.sub(r"[?[]", r"[\g<0>]", each)) if "*" in each else each == text
        for each in patterns
    )


class LedgerName(NamedTuple):
    """One generation of a namespace. The first is written `billing`, and the second `billing@2`."""

    namespace: str
    generation: int = 1

    def __str__(self) -> str:
        return self.namespace if self.generation == 1 else f"{self.namespace}@{self.generation}"

    def next(self) -> "LedgerName":
        return LedgerName(self.namespace, self.generation + 1)

    def is_valid(self) -> bool:
        """Return whether a ledger can have this name. A database can hold any text and any number."""
        return LedgerName.parse(str(self)) == self

    @staticmethod
    def parse(text: str) -> "LedgerName | None":
        """Return the name that `text` spells, or None. Each name has exactly one spelling."""
        found = _LEDGER.fullmatch(text)
        return LedgerName(found[1], int(found[2] or 1)) if found else None


def with_predecessors(names: list[LedgerName]) -> list[LedgerName]:
    """Return these names in order, each with the generation just before it.

    One absent predecessor stands for any number of them, so that a huge generation in a name costs nothing.
    """
    return sorted({*names, *(LedgerName(namespace, number - 1) for namespace, number in names if number > 1)})


def newest_of_each(names: Iterable[LedgerName]) -> list[LedgerName]:
    """Return the newest generation of each namespace."""
    return list({name.namespace: name for name in sorted(names)}.values())
