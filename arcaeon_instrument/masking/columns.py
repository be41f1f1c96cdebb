"""Which columns of a table hold secrets. Their name stands once, in the header."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from arcaeon_instrument.masking.names import NameRule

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
_RANDOM = re.compile(r"(?=[^0-9]*+[0-9])(?=[^A-Za-z]*+[A-Za-z])(?!\S*\w[(\[])\S{6,}(?<![,;:])(?<!_t)")
_VERDICTS = frozenset({"fail", "failed", "skip", "error"})
_WHOSE = re.compile(r"(?i)(?:user|login|e?-?mail|account|host|service|app|id)(?:[ _]?(?:name|id))?|name")


def secret_columns(names: Sequence[str], rule_for: RuleFor) -> dict[int, NameRule]:
    """By position. A row that starts with an id is data, whatever its other cells say."""
    if _ID.fullmatch(next(filter(None, names), "")):
        return {}
    is_a_tally = not _VERDICTS.isdisjoint(map(str.lower, names))
    titles = ((n, name) for n, name in enumerate(names) if not (is_a_tally and name.lower() == "pass"))
    return {n: rule for n, name in titles if (rule := rule_for(name)) and _TITLE.fullmatch(name)}


def declared_columns(labels: Any, rule_for: RuleFor) -> dict[int, str]:
    """By position, the secrets' names in a list of labels, of columns that have names, or of their levels."""
    if type(labels) is not list:
        return {}
    parts = (
        [each.get("name")] if type(each) is dict else each if type(each) is list else [each]
        for each in labels
    )
    return {
        n: name for n, names in enumerate(parts) for name in names if type(name) is str and rule_for(name)
    }


def header_row(row: list[Any], rule_for: RuleFor) -> dict[int, str]:
    """The same, for a first row that may as well be data."""
    if set(map(type, row)) != {str}:
        return {}
    return {n: row[n] for n in secret_columns(row, rule_for) if n or len(row) > 2}


def may_be_a_pair(header: list[str]) -> bool:
    """Rows of two are mostly names with their values, unless the first column says whose a secret is."""
    return len(header) == 2 and not _WHOSE.fullmatch(header[0])


def looks_random(value: str) -> bool:
    """For a place that may not be a secret's at all. Code has such words too, so its signs count against."""
    return bool(_RANDOM.fullmatch(value))
