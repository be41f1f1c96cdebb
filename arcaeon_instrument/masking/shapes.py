"""Secrets that show what they are by what stands around them: in URLs, commands, headers and PEM."""

import binascii
import re
from collections.abc import Iterator

from arcaeon_instrument.masking.marks import Places, matches_at, starts_of
from arcaeon_instrument.masking.text import Found

_TELEGRAM = re.compile(rb":(?<=[0-9]{8}:)(AA[\w-]{30,}+)")
_BEARER = re.compile(rb"bearer(?:[ \t]{1,8}|%20)([\w.~+/=|:-]{6,}+)")
_BASIC = re.compile(rb"basic ((?:[a-z0-9+/]{4}){2,}+(?:[a-z0-9+/]{2}==|[a-z0-9+/]{3}=)?)(?![\w+/=])")
_PEM_BEGIN = re.compile(rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----")
_PEM_END = re.compile(rb"-----END [A-Z0-9 ]{0,40}-----")
_SLASHES = rb":(?://|\\/\\/)"
# A password as people type it may hold @, / or #. What looks like a port and a path is not one.
_URL_PASSWORD = re.compile(
    _SLASHES + rb"""[^\s:/?#"'\[]{0,256}+:(?![0-9]{1,5}[/?#\\,])"""
    rb"""([^\s"/]{1,1024}|[^\s"@]{1,128})@(?=[\w\[/-])"""
)
_URL_TOKEN = re.compile(_SLASHES + rb"(?=[A-Za-z_-]{0,64}[0-9])([\w-]{20,256}+):?@")
_WEBHOOK = re.compile(rb"(?:hooks\.slack\.com/[a-z]+|discord(?:app)?\.com/api/webhooks)/([\w/-]{20,}+)")
_CURL_USER = re.compile(rb" (?:-u ?|--user[ =])\\?[\"']?[^\s:\"']{1,128}+:(?![0-9]{1,5}\s)([^\s\"'\\]++)")
_MYSQL_PASSWORD = re.compile(rb"mysql[a-z]{0,8} [^\n|;&]{0,200}?(?<= )-p(?!ort[ =])[\"']?([^\s\"']++)")
_FLAGGED_PASSWORD = re.compile(rb"(?:sshpass|docker login[^\n|;&]{0,200}?) -p ?[\"']?([^\s\"']++)")
_REDIS_PASSWORD = re.compile(rb"redis-cli[^\n|;&]{0,200}? -a [\"']?([^\s\"']++)")
_LISTED_USER = re.compile(rb"['\"](?:-u|--user)\\?['\"], ?\\?['\"][^\s:\"']{1,128}+:([^\s\"'\\]++)")
_SQL_PASSWORD = re.compile(rb"(?i)identified (?:with \w{1,40} )?by '([^'\n]{1,256}+)'")
_GO_DSN = re.compile(rb":([^\s:\"']{1,128}?)@(?:tcp|unix)\(")

# In lower-case text, a match starts at one of the first marks, and the second is somewhere too.
_IN_CONTEXT = (
    ((b"://", b":\\/\\/"), b"@", _URL_PASSWORD, "password"),
    ((b"://", b":\\/\\/"), b"@", _URL_TOKEN, "token"),
    ((b"hooks.slack", b"discord"), b"hooks", _WEBHOOK, "token"),
    ((b":aa",), b":aa", _TELEGRAM, "api_key"),
    ((b" -u", b" --user"), b"curl", _CURL_USER, "password"),
    ((b"'-u", b'"-u', b"'--user", b'"--user'), b"curl", _LISTED_USER, "password"),
    ((b"mysql",), b"mysql", _MYSQL_PASSWORD, "password"),
    ((b"sshpass",), b"sshpass", _FLAGGED_PASSWORD, "password"),
    ((b"docker login",), b"docker login", _FLAGGED_PASSWORD, "password"),
    ((b"redis-cli",), b"redis-cli", _REDIS_PASSWORD, "password"),
    ((b"identified ",), b"identified ", _SQL_PASSWORD, "password"),
)
HINTS = (
    *dict.fromkeys(hint for _, hint, _, _ in _IN_CONTEXT),
    b"bearer",
    b"basic ",
    b"private key",
    b"\\u00",
)
MARKS = (*HINTS, *(start for starts, _, _, _ in _IN_CONTEXT for start in starts), b"@tcp(", b"@unix(")


def find_shapes(text: bytes, lowered: bytes, places: Places) -> Iterator[Found]:
    for starts, hint, pattern, kind in _IN_CONTEXT:
        if hint in places:
            yield from (
                Found(*match.span(1), kind) for match in matches_at(starts_of(starts, places), pattern, text)
            )
    if b"@tcp(" in places or b"@unix(" in places:
        yield from (Found(*match.span(1), "password") for match in _GO_DSN.finditer(text))
    if b"bearer" in places or b"basic " in places:
        yield from _schemes(text, lowered, places)
    if b"private key" in places:
        yield from _private_keys(text)


def _schemes(text: bytes, lowered: bytes, places: Places) -> Iterator[Found]:
    for match in matches_at(places.get(b"bearer", ()), _BEARER, lowered):
        token = text[match.start(1) : match.end(1)].rstrip(b".:")
        is_word = len(token) < 20 and token.isalpha() and token[1:].islower()
        if token and not is_word:
            yield Found(match.start(1), match.start(1) + len(token), "token")
    for match in matches_at(places.get(b"basic ", ()), _BASIC, lowered):
        decoded = binascii.a2b_base64(text[match.start(1) : match.end(1)])
        if b":" in decoded and decoded.isascii() and decoded.decode().isprintable():
            yield Found(*match.span(1), "password")


def _private_keys(text: bytes) -> Iterator[Found]:
    end = 0
    while begin := _PEM_BEGIN.search(text, end):
        closing = _PEM_END.search(text, begin.end())
        end = closing.end() if closing else len(text)
        yield Found(begin.start(), end, "private_key")
