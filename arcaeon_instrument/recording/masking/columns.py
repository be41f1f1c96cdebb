"""Which columns of a table hold secrets. Their name stands once, in the header."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from arcaeon_instrument.recording.masking.names import NameRule

RuleFor = Callable[[str], NameRule | None]

COLUMN_KEYS = (
    "columns",
    "column_names",
    "columnNames",
    "cols",
    "description",
    "fields",
    "header",
    "headers",
    "keys",
)

# A few words, but no sentence, such as a ticket's subject.
_TITLE = re.compile(
    r"(?i)(?!.*\b(?:a|the|my|your|our|forgot|reset|change|lost|wrong) )\w[\w.-]*(?: [\w.-]+){0,2}"
)
_ID = re.compile(r"[A-Z#]{0,4}-?[0-9]+")
_WHOSE = re.compile(r"(?i)(?:user|login|e?-?mail|account|host|service|app|id)(?:[ _]?(?:name|id))?|name")


def secret_columns(names: Sequence[str], rule_for: RuleFor) -> dict[int, NameRule]:
    """By position. A row that starts with an id is data, whatever its other cells say."""
    if _ID.fullmatch(next(filter(None, names), "")):
        return {}
    return {n: rule for n, name in enumerate(names) if (rule := rule_for(name)) and _TITLE.fullmatch(name)}


def column_names(header: Any, rule_for: RuleFor) -> list[str] | None:
    """If this is a list of names, or of columns that have names, and one of them is a secret's."""
    if type(header) is not list:
        return None
    names = list(map(_name_of, header))
    are_names = all(type(name) is str and len(name) < 64 for name in names)
    return names if are_names and secret_columns(names, rule_for) else None


def header_row(row: list[Any], rule_for: RuleFor) -> list[str] | None:
    """Rows of two are mostly names with their values, unless the first column says whose a secret is."""
    names = column_names(row, rule_for) if set(map(type, row)) == {str} else None
    is_a_pair = names and len(names) == 2 and not _WHOSE.fullmatch(names[0])
    return None if is_a_pair else names


def _name_of(column: Any) -> Any:
    if type(column) is dict:
        return column.get("name")
    return column[0] if type(column) is list and column else column  # as a cursor's `description` has it
