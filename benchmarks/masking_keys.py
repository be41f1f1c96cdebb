"""The share of the kinds of provider key that a current scanner knows, and that we mask with no name nearby.

Keys are made up from the pattern of each of Kingfisher's rules, which include those of betterleaks and
Veles. The scanner then says which of them it finds in a plain sentence. It never goes online for that.
"""

import random
import re
import string
from collections.abc import Iterator
from re import _parser as parser
from typing import Any

SENTENCE = "It gave me {} this morning."
KEYS_OF_A_KIND, ENOUGH = 20, 18

_PRINTABLE = string.ascii_letters + string.digits + "_-+/=.~:"
_CATEGORIES = {"DIGIT": string.digits, "WORD": string.ascii_letters + string.digits + "_", "SPACE": " "}
_POSIX = {"alnum": "A-Za-z0-9", "alpha": "A-Za-z", "digit": "0-9", "xdigit": "0-9a-fA-F", "space": r"\s"}


def _alphabet(members: list[Any]) -> str:
    letters = ""
    for kind, value in members:
        if kind is parser.LITERAL:
            letters += chr(value)
        elif kind is parser.RANGE:
            letters += "".join(map(chr, range(value[0], value[1] + 1)))
        elif kind is parser.CATEGORY:
            letters += _CATEGORIES.get(str(value).removeprefix("CATEGORY_"), _PRINTABLE)
    if members[0][0] is parser.NEGATE:
        return "".join(letter for letter in _PRINTABLE if letter not in letters)
    return letters


def _made_up(nodes: Any, rng: random.Random) -> str:
    """Return a random text that matches a parsed pattern."""
    text = ""
    for kind, value in nodes:
        if kind is parser.LITERAL:
            text += chr(value)
        elif kind is parser.IN:
            text += rng.choice(_alphabet(value))
        elif kind in (parser.ANY, parser.NOT_LITERAL):
            text += rng.choice(string.ascii_letters)
        elif kind is parser.BRANCH:
            text += _made_up(rng.choice(value[1]), rng)
        elif kind is parser.SUBPATTERN:
            text += _made_up(value[3], rng)
        elif kind in (parser.MAX_REPEAT, parser.MIN_REPEAT):
            least, most, repeated = value
            count = rng.randint(least, min(most, least + 40))
            text += "".join(_made_up(repeated, rng) for _ in range(count))
    return text


def _in_python_syntax(pattern: str) -> str:
    pattern = re.sub(r"\[:(\w+):\]", lambda name: _POSIX.get(name[1], "a-z"), pattern)
    return re.sub(r"\(\?-?i\)", "", pattern).replace(r"\z", r"\Z").replace("(?<", "(?P<")


def kinds(seed: int) -> Iterator[tuple[str, list[str]]]:
    """Yield each rule's id with keys that the scanner finds when they stand alone in a sentence."""
    from kingfisher_sdk import Rules, Scanner

    rules = Rules()
    scanner, rng = Scanner(rules, base64=False), random.Random(seed)
    for rule in rules.metadata():
        if not rule["visible"]:
            continue  # The rule finds an id or a host name that another rule needs.
        try:
            nodes = parser.parse(_in_python_syntax(rules.detail(rule["id"])["pattern"]))
        except re.error:
            continue
        keys = []
        for _ in range(5 * KEYS_OF_A_KIND):
            sample = _made_up(nodes, rng)
            found = [each.secret for each in scanner.scan(sample) if each.rule_id == rule["id"]]
            if found and any(each.rule_id == rule["id"] for each in scanner.scan(SENTENCE.format(found[0]))):
                keys.append(found[0])
        if len(keys) >= KEYS_OF_A_KIND:
            yield rule["id"], keys[:KEYS_OF_A_KIND]
