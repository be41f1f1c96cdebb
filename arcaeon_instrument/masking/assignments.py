"""Secrets that text gives a name to: in JSON, reprs, headers, queries, settings, flags and XML."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from arcaeon_instrument.masking.marks import Places, matches_at
from arcaeon_instrument.masking.names import NameRule
from arcaeon_instrument.masking.text import Found

_NAME_END = rb"[\w.-]{0,40}+"
_SEPARATOR = rb"""(?:
      (?P<closed>\\{0,15}["'])?(?:\]|\*\*)?[ \t]{0,40}+(?P<sign>=>|:=|=(?!=)|:(?!:)|%3[ad])
      (?(closed)\s{0,200}+|(?:\*\*(?=[ ]))?[ \t]{0,40}+)
    | (?P<pair>(?:\\{0,15}["'])?,?(?:\s|\\n){1,200}+(?:\\{0,15}["'])?
        [a-z]{0,12}?value(?:\\{0,15}["'])?[:=][ ]?
      | \\{0,15}["'],\\{0,15}["'][a-z]{0,12}?value\\{0,15}["']:)
    | (?P<listed>\\{0,15}["'],\s{0,200}+)(?=b?\\{0,15}["'])
    | (?P<tag>(?:[ ][\w:]{1,30}="[^"<>]{0,200}+"){0,5}>)
    | (?P<spaced>[ ])(?P<verb>(?:is|was|to):?[ ])?
    )"""
_NAME_START = re.compile(rb"[\w.-]{0,60}+")  # matched against reversed text
_OPENING_QUOTE = re.compile(rb"""[bu]?(\\{0,15})(["'`])(?:\2\2(?=[^\s,}\])]))?""")
_QUOTES = {quote: re.compile(rb"(?<!\\)(\\*+)" + quote) for quote in (b'"', b"'", b"`")}
_BRACKET = re.compile(rb"""[\[\]{}()]|(?<!\\)(\\*+)(["'])""")
_WORD = re.compile(rb"""(?:(?![&;,] ?[\w .-]{1,40}=|\\{1,15}[nr"']|%26|</|<br)[^\s"'`])++""")
_JSON_SCALAR = re.compile(rb"[^\s,}\]\)]++")
_QUERY_VALUE = re.compile(rb"""[^\s"'<>&#\\]++""")
_REST_OF_LINE = re.compile(rb"""(?:(?!\\{1,15}[nr"']|["'](?:[\s,)}\]]|\Z))[^\r\n])++""")
_UP_TO_SEMICOLON = re.compile(rb"""[^;"'\r\n]{1,200}+(?=;)""")
_BLOCK = re.compile(rb"[|>][+-]?\r?\n(([ ]++)[^\n]*+(?:\n\2[^\n]*+)*+)")
_LABEL_START = re.compile(rb"[a-z]{1,12}[ ](?:[a-z]{1,12}[ ])?\Z")
_LONGEST_QUOTED = 1 << 16
_TAG_TEXT = re.compile(rb"<!\[CDATA\[[^<]{1,4096}+|[^<]{1,4096}+(?=</)")
_SENTENCE = re.compile(rb"[A-Za-z][a-z]{0,14},? [A-Za-z]")
_SCHEME = re.compile(rb"(?i)(?:bearer|basic|token|digest|negotiate|apikey|bot|aws4-[\w-]{1,20}) ")
_NO_SECRET = re.compile(
    rb"(?i)null|none|true|false|undefined|\*+|\$\{?\w+\}?|\[masked:\w+\]|\W{0,2}|&nbsp;?"
    rb"|(?-i:(?:\w+\.)?(?:Optional\[)?(?:str|bytes|SecretStr)\]?(?: \| None)?(?: = None)?,?\s*)"  # a type
)
_FLAG_SETTING_OR_PASSWORD = re.compile(rb"--|_|pass|pw|pin")
_HEADERS = (b"authorization", b"cookie")
_SECRET_IN_A_QUERY = re.compile(rb"key|sig|(?:[\w-]+[_-])?signature")


@cache
def _after(stem: bytes) -> re.Pattern[bytes]:
    return re.compile(re.escape(stem) + b"(?P<rest>" + _NAME_END + b")" + _SEPARATOR, re.VERBOSE)


def find_assignments(
    text: bytes,
    lowered: bytes,
    places: Places,
    stems: Iterable[bytes],
    rule_for: Callable[[str], NameRule | None],
) -> Iterator[Found]:
    matches = [match for stem in stems for match in matches_at(places[stem], _after(stem), lowered)]
    searched_to = rejected_to = 0
    for match in sorted(matches, key=re.Match.start):
        if match.start() < searched_to or _is_a_plain_word(lowered, match):
            continue
        lead = _NAME_START.match(lowered[max(0, match.start() - 60) : match.start()][::-1])
        start = match.start() - (lead.end() if lead else 0)
        before = text[start - 1 : start] if start else b"\n"
        if before == b"\\" and text[start : start + 1] in b"nrt":
            start, before = start + 1, b"\n"
        name = text[start : match.end("rest")]
        in_query = before in b"?&" and match["sign"] == b"="
        rule = rule_for(name.decode("utf-8", "replace"))
        if (
            rule is None
            and match["sign"]
            and (label := _LABEL_START.search(lowered, max(0, start - 26), start))
        ):
            # As in "API key: ...".
            rule = rule_for(text[label.start() : match.end("rest")].decode("utf-8", "replace"))
        if (name, match["sign"]) == (b"PASS", b":"):
            continue  # a test's verdict
        if rule is None and in_query and _SECRET_IN_A_QUERY.fullmatch(name.lower()):
            rule = NameRule("secret", lambda value: len(value) >= 16)
        if rule is None or not (found := _value(text, match, name, before, rule)):
            continue
        searched_to = found.end
        value = text[found.start : found.end]
        if is_secret(value, rule):
            yield found
        elif len(value) < 256 or found.start >= rejected_to:
            # It may hold an assignment of its own. A long one inside a long one is not read a third time.
            searched_to, rejected_to = found.start, max(rejected_to, found.end)


def _is_a_plain_word(lowered: bytes, match: re.Match[bytes]) -> bool:
    """With only a space after it, just a flag, a setting or a word for a password introduces a secret."""
    if not match["spaced"] or match["verb"]:
        return False
    word = lowered[max(0, match.start() - 60) : match.end("rest")].rpartition(b" ")[2]
    return not _FLAG_SETTING_OR_PASSWORD.search(word)


def is_secret(value: bytes, rule: NameRule) -> bool:
    text = value.decode("latin-1")
    if _NO_SECRET.fullmatch(value) or (rule.spares and rule.spares(text)):
        return False
    return not rule.fits or bool(rule.fits(text))


def _value(text: bytes, match: re.Match[bytes], name: bytes, before: bytes, rule: NameRule) -> Found | None:
    at, kind = match.end(), rule.kind
    is_flag = name.startswith(b"--")
    if match["tag"]:
        return _span(_TAG_TEXT.match(text, at), kind) if before in b"<:" else None
    if match["listed"] and not (is_flag or _opens_a_tuple(text, match, name)):
        return None
    if match["spaced"] and not is_flag:
        return _spoken(text, match) if kind == "password" and not rule.fits else _told(text, match, rule)
    if opening := _OPENING_QUOTE.match(text, at):
        if not match["closed"] and text[opening.end() : opening.end() + 1] == b")":
            return None  # the quote ends a prompt, as in input("Password: ")
        return _quoted(text, opening, kind, may_span_lines=match["sign"] == b"=")
    if match["sign"] == b":" and (block := _BLOCK.match(text, at)):
        return Found(block.end(2), block.end(), kind)
    if before == b";" and match["sign"] == b"=" and (setting := _UP_TO_SEMICOLON.match(text, at)):
        return _span(setting, kind)
    quote = match["closed"] if match["closed"] and match["sign"] == b":" else b""
    if text[at : at + 1] in (b"{", b"[", b"(") and (quote or match["sign"] == b"="):
        return None if rule.fits else Found(at, _closing_bracket(text, at), kind, quote)
    if quote:
        return _span(_JSON_SCALAR.match(text, at), kind, quote)
    if before in b"?&":
        return _span(_QUERY_VALUE.match(text, at), kind)
    if is_flag and match["spaced"] and text[at : at + 1] == b"-":
        return None
    if _SCHEME.match(text, at) or (match["sign"] == b":" and name.lower().endswith(_HEADERS)):
        return _span(_REST_OF_LINE.match(text, at), kind)
    if match["sign"] == b":" or text[at - 1 : at] == b" ":
        if kind == "password" and not rule.fits and _starts_a_line(text, match.end("rest") - len(name)):
            return _span(_REST_OF_LINE.match(text, at), kind)
        if match["sign"] == b":" and _SENTENCE.match(text, at):
            return None  # "invalid token: it has expired"
    return _word(text, at, kind)


def _opens_a_tuple(text: bytes, match: re.Match[bytes], name: bytes) -> bool:
    """As in a repr of headers: ('authorization', '...')."""
    start = match.end("rest") - len(name)
    return text[max(0, start - 4) : start].endswith((b"('", b"(b'", b'[["', b'],["', b', ["'))


def _starts_a_line(text: bytes, at: int) -> bool:
    lead = text[max(0, at - 40) : at].rstrip(b" \t-")
    return not lead or lead.endswith((b"\n", b"\\n"))


def _spoken(text: bytes, match: re.Match[bytes]) -> Found | None:
    """As in "the password is hunter2", or SQL's PASSWORD 'hunter2'."""
    if opening := _OPENING_QUOTE.match(text, match.end()):
        found = _quoted(text, opening, "password", may_span_lines=False)
        return found if text[found.end : found.end + 1] in (b"\\", opening[2]) else None
    return _told(text, match, NameRule("password"))


def _told(text: bytes, match: re.Match[bytes], rule: NameRule) -> Found | None:
    """After such a name, a word with letters and digits is the secret itself. Any other is just prose."""
    opening = _OPENING_QUOTE.match(text, match.end())
    # As in "ENV DB_PASSWORD x".
    is_setting = b"_" in text[max(0, match.start() - 12) : match.start() + 4].rpartition(b" ")[2]
    introduces = match["verb"] or is_setting or rule.kind == "password"
    found = _word(text, opening.end() if opening else match.end(), rule.kind) if introduces else None
    word = text[found.start : found.end] if found else b""
    return found if len(word) >= 6 and re.search(rb"[0-9]", word) and re.search(rb"[A-Za-z]", word) else None


def _word(text: bytes, at: int, kind: str) -> Found | None:
    word = _WORD.match(text, at)
    return Found(at, at + len(word[0].rstrip(b",;.)}]>")), kind) if word else None


def _span(match: re.Match[bytes] | None, kind: str, quote: bytes = b"") -> Found | None:
    return Found(*match.span(), kind, quote) if match else None


def _quoted(text: bytes, opening: re.Match[bytes], kind: str, *, may_span_lines: bool) -> Found:
    """A quote that is never closed ends with its line."""
    start = opening.end()
    end, after = _closing_quote(text, opening, start + _LONGEST_QUOTED)
    if not (may_span_lines and after > end) and (line_end := text.find(b"\n", start, end)) >= 0:
        end = line_end
    return Found(start, end, kind)


def _closing_quote(text: bytes, opening: re.Match[bytes], limit: int) -> tuple[int, int]:
    """Where it is, escapes included. JSON inside JSON doubles the backslashes and adds one at each level."""
    escapes = len(opening[1])
    for quote in _QUOTES[opening[2]].finditer(text, opening.end(), limit):
        if len(quote[1]) % (2 * escapes + 2) == escapes:
            return quote.end() - escapes - 1, quote.end()
    return len(text), len(text)


def _closing_bracket(text: bytes, at: int) -> int:
    depth = 0
    while mark := _BRACKET.search(text, at):
        at = _closing_quote(text, mark, len(text))[1] if mark[2] else mark.end()
        depth += 0 if mark[2] else 1 if mark[0] in b"[{(" else -1
        if not depth:
            return at
    return len(text)
