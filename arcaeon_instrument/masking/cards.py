"""Card numbers: an issuer's prefix, its length, and a valid check digit."""

import re
import string
from collections.abc import Iterator

from arcaeon_instrument.masking.names import labels_an_identifier
from arcaeon_instrument.masking.text import Found

_CARD = re.compile(
    rb"[2-6](?:(?<![A-Za-z0-9-].)|(?<=\\[nrt].))(?<![0-9]\..)[0-9]{3}"
    rb"(?:[0-9]{9,15}|([ -])(?:[0-9]{4}\1[0-9]{4}\1[0-9]{4}|[0-9]{6}\1[0-9]{4,5}))"
    rb"(?!\w|[.-][0-9](?![0-9]/)|-[a-f])"
)
_ISSUED = re.compile(
    rb"4(?:[0-9]{12}|[0-9]{15}|[0-9]{18})|(?:5[0-8]|2[2-7]|35|6[02-7])[0-9]{14}|3[47][0-9]{13}|3[0689][0-9]{12}"
    rb"|62[0-9]{15,17}"
)
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")

# With every digit as 0, a card has one of these.
CARD_SIGNS = (b"0" * 13, b"0000 0000 0000 ", b"0000-0000-0000-", b"0000 000000 ", b"0000-000000-")

# Quicker to search: c is a first digit, d another, w a letter that ends no escape, and . anything else.
_CLASS_OF = {
    **dict.fromkeys(set(string.ascii_letters) - set("nrt"), "w"),
    **dict.fromkeys("01789", "d"),
    **dict.fromkeys("23456", "c"),
}
_CLASSES = bytes(ord(_CLASS_OF.get(chr(byte), ".")) for byte in range(256))
_ENOUGH_DIGITS = rb"(?=[cd]{3}(?:[cd]{9}|\.[cd]{4}(?:\.[cd]{4}|[cd]{2})\.[cd]{4}))"
# These find the same. A search is quick if its first character is rare.
_START_AMONG_DIGITS = re.compile(rb"\.c" + _ENOUGH_DIGITS)
_START_AMONG_WORDS = re.compile(rb"c(?<=\.c)" + _ENOUGH_DIGITS)


def find_cards(text: bytes) -> Iterator[Found]:
    classes = b"." + text.translate(_CLASSES)
    sample = classes[::61]
    starts = _START_AMONG_DIGITS if 2 * sample.count(b"c") > sample.count(b".") else _START_AMONG_WORDS
    for near in starts.finditer(classes):
        if not (match := _CARD.match(text, start := near.end() - 2)):
            continue
        if _ISSUED.fullmatch(digits := match[0].translate(None, b" -")) and _has_its_check_digit(digits):
            label = text[max(0, start - 40) : start]
            if not labels_an_identifier(label.decode("latin-1")):
                is_json_number = label.rstrip().endswith(b'":') and not match[1]
                yield Found(*match.span(), "card", b'"' if is_json_number else b"")


def _has_its_check_digit(digits: bytes) -> bool:
    return (sum(digits[::-2]) + sum(digits[-2::-2].translate(_DOUBLED)) - ord("0") * len(digits)) % 10 == 0
