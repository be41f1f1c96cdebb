"""Secrets that show what they are by their own shape, or by the command or URL around them.

Providers' keys come from the table in `provider_keys.tsv`. Each mask ends where the alphabet of its secret
ends, and never depends on a closing marker.
"""

import binascii
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from arcaeon_instrument._internal.masking.labels import COOKIES
from arcaeon_instrument._internal.masking.names import PASSWORD, WORDLIKE, is_secret, looks_random
from arcaeon_instrument._internal.masking.shell import READER_MARKS, find_piped, literal_at
from arcaeon_instrument._internal.masking.text import Budget, Found, Marks, Places, pattern, starts_of

_ALPHABETS = {"alnum": "A-Za-z0-9", "hex": "0-9a-fA-F", "url": r"\w\-", "caps": "A-Z0-9"}
_WORD_START = rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"  # An escape may stand before a key.
_IN_BASE64 = pattern(rb"(?<=[A-Za-z0-9+/]{15}[+/])|(?<=[A-Za-z0-9+/]{40}\n)")
_OTHER_HALF = pattern(rb"(?:(?<![\w+/])|(?<=\\[nrt]))(?![0-9a-f]{40})[A-Za-z0-9+/]{30,40}+(?![\w+/=])")


_TABLE = Path(__file__).with_name("provider_keys.tsv").read_text("utf-8").splitlines()
_ROWS = (line.split("\t") for line in _TABLE if not line.startswith("#"))
KEY_FORMS = {prefix: form for _, prefixes, *form in _ROWS for prefix in prefixes.encode().split()}


@cache
def key_pattern(prefix: bytes) -> re.Pattern[bytes]:
    alphabet, length, *_ = KEY_FORMS[prefix]
    base = next(name for name in _ALPHABETS if alphabet.startswith(name))
    letters = _ALPHABETS[base] + re.escape(alphabet.removeprefix(base))
    rest = rf"([{letters}]{{{re.sub('[+-]', ',', length)}}})(?<!\.)(?![A-Za-z0-9])".encode()
    return re.compile(b"%b.{%d}%b" % (_WORD_START, len(prefix), rest))


def find_keys(text: bytes, places: Places) -> Iterator[Found]:
    for prefix in filter(KEY_FORMS.__contains__, places):
        form, pair_length, end = key_pattern(prefix), int(*KEY_FORMS[prefix][2:]), 0
        for start in places[prefix]:
            if start < end or not (key := form.match(text, start)):
                continue
            end = key.end()
            # A short prefix turns up by chance: in base64, and in names such as `sk-learn-for-beginners`.
            if len(prefix) < 5 and (_IN_BASE64.match(text, start) or not re.search(rb"[^\W_]{12}", key[1])):
                continue
            if key[0].isupper() or not WORDLIKE.fullmatch(key[1].rstrip(b"0123456789")):
                yield Found(start, end, "api_key")
                for word in _OTHER_HALF.finditer(text, max(0, start - 200), end + 300) if pair_length else ():
                    if len(word[0]) == pair_length and not WORDLIKE.fullmatch(word[0]):
                        yield Found(*word.span(), "secret")


# A line end in a private key may be escaped, and the next line may have a margin or be a string of its own.
_PEM = (
    rb"(-----BEGIN[ A-Z0-9]{0,30}PRIVATE KEY(?: BLOCK)?-----(?:%(gap)b(?:Proc-Type|DEK-Info|Version): \S++)*+"
    rb"(?:%(gap)b(?=[^\s;]{0,80}?[A-Z])(?:[A-Za-z0-9+/=]|\\/){16,}+)++"
    rb"(?:(?:%(gap)b[\w+/=]{1,80}+){0,2}%(gap)b-----END[ A-Z0-9]{0,40}-----|%(gap)b[\w+/]++=++)?)"
) % {b"gap": rb"""(?:[ \t"',+]|\\{1,8}[nr"]|\r){0,40}+(?:\n[ \t>#*+"'-]{0,40}?){0,3}?"""}
# A password as people type it may hold @, / or #. What looks like a port and a path is not one.
_URL = rb"""://[^\s:/?#"'\[]{0,256}+:(?![0-9]{1,5}[/?#\\,])([^\s"/]{1,256}|[^\s"@]{1,128})@(?=[\w\[/${-])"""
_CURL = rb"""curl(?:(?!curl)[^\n|;&]|(?<=\\)\n){0,400}?[ '"](?:%b)(?:['"], ?|[ =])?['"]?"""
# A command goes on after a backslash at the end of a line, and it ends at an operator.
_OPTIONS = rb"(?:[^\n|;&]|(?<=\\)\n){0,200}?(?<=\s)"
_PARTS = {
    b"gap": rb"(?:[ \t]|\\\r?\n)++",
    b"word": rb"""(?:"[^"\n]*+"|'[^'\n]*+'|\$\([^()\n]*+\)|[^\s;&|<>()`"'\\])++""",
    b"last": rb"(?![<>#]|2>)()",  # A redirection or a comment is no argument.
}
# Where a secret is known by its position, an option's value must not be counted as an argument.
_PARTS[b"flag"] = rb"(?:%(gap)b-(?:[A-Za-z]*[Cr]%(gap)b[0-9]++|\w++))" % _PARTS
_HTPASSWD = (
    rb"htpasswd(?=%(flag)b*?%(gap)b-\w*b)"
    rb"(?:(?=%(flag)b*?%(gap)b-\w*n)%(flag)b++|%(flag)b++%(gap)b%(word)b)"  # With -n, no file is named.
    rb"%(gap)b%(word)b%(gap)b%(last)b"
) % _PARTS
# Prose also says "vault login", so the word after its options must have a digit or be long.
_VAULT = (
    rb"vault (?:login|operator unseal)"
    rb"(?:%(gap)b--?(?:(?:address|namespace|ns|method|path|format|field|header|mfa|wrap-ttl|tls-server-name"
    rb"|(?:ca|client)-\w++)%(gap)b)?%(word)b)*+"
    rb"""%(gap)b(?![a-z_]++=)(?=["']?(?=[\w.+/-]{6})(?:\S{20}|\S*?\d))%(last)b"""
) % _PARTS
_LONGEST_COMMAND = 1000  # A program is read only this far, so that many of them in a row take linear time.
_BASE64 = rb"((?:[A-Za-z0-9+/]{4}){2,}+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)(?![\w+/=])"

# Each has its kind, its marks, and a pattern that starts at a mark. The pattern's group is the secret. If the
# group is empty, the secret is the literal that follows. The number moves the start back from the mark.
_SHAPES: list[tuple[str, bytes, bytes, int]] = [
    ("jwt", b"eyJ", _WORD_START + rb"(eyJ[\w-]{8,2048}+(?:\.[\w-]*+){2,4}(?<!\.))", 0),
    ("private_key", b"-----BEGIN", _PEM, 0),
    ("private_key", b"LS0tLS1CRUdJTi", rb"(?=.{9,40}?(?:UFJJVkFURS|BSSVZBVEU|QUklWQVRF))([\w+/=]{99,}+)", 0),
    ("password", b"://", _URL, 0),
    ("token", b"://", rb"(?<!ssh)://(?=[A-Za-z_-]{0,64}[0-9])([\w-]{20,256}+)(?::|:x-oauth-basic)?@", 0),
    ("token", b"hooks.slack.com/|/api/webhooks/", rb"[a-z./]{13,26}/(?=[0-9T])([\w/-]{20,}+)", 0),
    ("api_key", b":AA", rb"(?<=[0-9]{8}):(AA[\w-]{30,}+)", 0),  # Telegram
    ("api_key", b".atlasv1.", rb"([A-Za-z0-9]{14}\.atlasv1\.[\w=-]{60,}+)", 14),  # Terraform
    ("api_key", b"7Q~|8Q~", rb"(?<![\w~.-])([\w~.-]{3}[78]Q~[\w~.-]{31,34}+)", 3),  # Microsoft Entra
    ("token", b"Bearer|bearer", rb"\w{6}(?:[ \t]{1,8}|%20)([\w.~+/=:-]{6,}(?:\|\w{20,})?)(?<![.:])", 0),
    ("password", b"Basic |basic ", rb"\w{5} " + _BASE64, 0),
    ("password", b":543|:6432:|:*:", rb":(?:\d{4}|\*):(?!\d)[\w*-]{1,64}+:[\w*.@-]{1,64}+:()", 0),  # .pgpass
    ("secret", b"\tFALSE\t|\tTRUE\t", rb"\t\w++\t[0-9]{1,12}\t\S{1,100}+\t()", 0),  # a cookie jar
    ("secret", b"Added cookie |Replaced cookie ", rb"\w++ cookie [^\s=]{1,100}+=()", 0),  # curl -v
    ("secret", b"SecureString", rb"\w{12}(?:\t| *+\|++(?:\n\|++ ++Value *+\|)? ++)()", 0),  # AWS's tables
    ("password", b"curl", _CURL % b"-u|--(?:proxy-)?user" + rb"""[^\s:"']{1,128}+:(?![0-9]{1,5}\s)()""", 0),
    ("secret", b"curl", _CURL % b"-b" + COOKIES, 0),
    ("password", b"mysql|mariadb", rb"[a-z-]{5,16}+ %b-p(?!ort[ =]|[0-9]++:)()" % _OPTIONS, 0),
    ("password", b"sshpass", rb"sshpass -p ?()", 0),
    ("password", b"docker login|az login|mongosh |mongodump ", rb"%b-p ?()" % _OPTIONS, 0),
    ("password", b"ldapsearch|ldapadd|ldapmodify|ldapdelete|ldapwhoami", rb"%b-w ()" % _OPTIONS, 0),
    ("password", b"zip -", rb"%b-P ()" % _OPTIONS, 0),
    ("password", b"smbclient ", rb"""%b(?:-U ?|--user[ =])["']?[\w.@/\\-]++%%()""" % _OPTIONS, 0),
    ("password", b"htpasswd -", _HTPASSWD, 0),
    ("secret", b"gh secret set ", rb"%b(?:-b[ =]?|--body[ =])()" % _OPTIONS, 0),
    ("secret", b"vault login |vault operator unseal ", _VAULT, 0),
    ("password", b"redis-cli", rb"%b-a ()" % _OPTIONS, 0),
    ("password", b" pass:", rb"(?:(?<=-passin)|(?<=-passout)) pass:()", 0),  # openssl
    ("password", b"IDENTIFIED |identified ", rb"(?i)identified (?:with \w{1,40} )?by (?=')()", 0),
]
_PATTERNS = [
    (kind, marks.split(b"|"), pattern(source), lead, source.endswith(b"()"))
    for kind, marks, source, lead in _SHAPES
]
_GO_DSN_MARKS, _GO_DSN = (b"@tcp(", b"@unix("), pattern(rb""":([^\s:"']{1,128})\Z""")
SHAPE_MARKS = frozenset([*_GO_DSN_MARKS, *READER_MARKS]).union(*(marks for _, marks, *_ in _PATTERNS))
# What these marks introduce may be in the next item of a list, or behind an escape or a margin.
CONTEXT_MARKS = SHAPE_MARKS - {b"://", b"eyJ", b"Basic ", b"basic "}
_ACCOUNT = pattern(rb"""(?i)\b(?:user|role|grant)\s|@|['"`]\s*+\Z""")  # SQL names one before its password.
_EXAMPLE = pattern(rb"(?i)[\[<{]?(?:my|your)?[_-]?(?:pass(?:wo?r?d)?|pwd?|p)[\]>}]?|tiger|.*\$\(.*")


def find_shapes(text: bytes, places: Places) -> Iterator[Found]:
    yield from find_keys(text, places)
    if SHAPE_MARKS.isdisjoint(places):
        return
    yield from find_piped(text, starts_of(READER_MARKS, places))
    for kind, marks, shape, lead, precedes_the_secret in _PATTERNS:
        end, reach = 0, _LONGEST_COMMAND if precedes_the_secret else len(text)
        for at in () if places.keys().isdisjoint(marks) else starts_of(marks, places):
            if at >= max(end, lead) and (match := shape.match(text, at - lead, at + reach)):
                start, end = match.span(1) if match[1] else literal_at(text, match.end())[:2]
                is_prose = match[0] == b"identified by " and not _ACCOUNT.search(text, max(0, at - 200), at)
                if _is_real(value := text[start:end], kind, marks[0]) and not (is_prose and value.isalpha()):
                    yield Found(start, end, kind)
    for at in starts_of(_GO_DSN_MARKS, places):
        if (match := _GO_DSN.search(text, max(0, at - 129), at)) and _is_real(match[1], "password", b""):
            yield Found(*match.span(1), "password")


def _is_real(value: bytes, kind: str, mark: bytes) -> bool:
    """Return whether a value is more than a word, a reference, or what a manual puts in a secret's place."""
    if mark == b"Basic ":
        return re.fullmatch(rb"[ -9;-~]*+:[ -~]*+", binascii.a2b_base64(value)) is not None
    if kind in ("password", "secret"):
        return is_secret(value, PASSWORD) and not _EXAMPLE.fullmatch(value)
    return mark != b"Bearer" or looks_random(value) or value.isdigit()


_CARD = pattern(
    rb"(?:(?<![\w-])|(?<=\\[nrt]))(?<![0-9]\.)[0-9]{4}(?:[0-9]{9,15}|([ -])(?:[0-9]{4}\1[0-9]{4}\1[0-9]{4}"
    rb"(?<![0-9A-F]{4} .{19})(?!(?: [0-9A-F]{4}){2})|[0-9]{6}\1[0-9]{4,5}))(?!\w|[.-][0-9](?![0-9]/)|-[a-f])"
)
_ISSUED = pattern(rb"4.{12}(?:...){0,2}|(?:5[0-8]|2[2-7]|35|6[02-7]).{14}|3[47].{13}|3[0689].{12}|62.{15,17}")
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")
# Separate patterns that start with a literal are much quicker than one with alternatives.
_CARD_LABELS = [pattern(word) for word in rb"card visa amex pan\b(?<!\w...) cc\b(?<!\w..)".split()]
IDENTIFIER_LABEL = pattern(
    rb"(?:(?i:order|invoice|tracking|shipment|ticket|receipt|imei|isbn|sku|serial|transaction|timestamp)"
    rb"(?i:[ _-]?(?:no|nr|num|number|ref)s?)?|(?<![A-Za-z])(?i:ids?)|[a-z]I[dD]s?)[^\w\n]{0,6}\Z|[a-z]/\Z"
)
# These find the first 13 bytes of a card number, with the byte before them.
_CARD_STARTS = (rb"[0-9]{12}", rb"[0-9]{3}[ -][0-9]{4}(?:[ -][0-9]{3}|[0-9]{2}[ -][0-9])")
_CARD_MARKS = Marks(exact=[rb"[^0-9A-Za-mo-qsu-z][2-6]" + start for start in _CARD_STARTS], width=14)


def find_cards(text: bytes, budget: Budget) -> list[Found]:
    """Find the numbers that have an issuer's prefix and length, and a valid check digit."""
    if not (places := _CARD_MARKS.places_in(b" " + text, budget)):
        return []
    numbers = [number for at in starts_of(places, places) if (number := _CARD.match(text, at))]
    # One random number in ten has a valid check digit. Among many that have none, the few that do are ids.
    sample = numbers[:: len(numbers) // 500 + 1]
    are_ids = len(sample) >= 8 and 4 * sum(map(_is_a_card_number, sample)) < len(sample)
    if are_ids and not _names_a_card(text):
        numbers = [number for number in numbers if number[1]]
    finds = []
    for number in filter(_is_a_card_number, numbers):
        label = text[max(0, number.start() - 30) : number.start()]
        is_chance = are_ids and not number[1] and not _names_a_card(label)
        if not is_chance and not IDENTIFIER_LABEL.search(label):
            is_json_number = label.rstrip().endswith(b'":') and not number[1]
            finds.append(Found(*number.span(), "card", b'"' if is_json_number else b""))
    return finds


def _names_a_card(text: bytes) -> bool:
    lowered = text.lower()
    return any(label.search(lowered) for label in _CARD_LABELS)


def _is_a_card_number(number: re.Match[bytes]) -> bool:
    digits = number[0].translate(None, b" -")
    total = sum(digits[::-2]) + sum(digits[-2::-2].translate(_DOUBLED)) - ord("0") * len(digits)
    return total % 10 == 0 and _ISSUED.fullmatch(digits) is not None
