"""Which names hold secrets. A name's last word says what it holds: `api_key` does, `key_count` does not."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple


class NameRule(NamedTuple):
    kind: str
    fits: Callable[[str], object] | None = None  # if set, only text or a number that passes is masked
    spares: Callable[[object], object] | None = None  # what passes is ordinary under this name


# Every name with a rule has one of these in it, so text without them needs no closer look.
STEMS = (
    *("pass", "pw", "secret", "security", "token", "key", "auth", "cred", "cookie", "jwt", "bearer"),
    *("cv", "otp", "pin", "card", "cc_n", "ccn", "mnemonic", "phrase", "sig", "sessi"),
)

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_RANDOM_RUN = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9])(?=[0-9]*+[A-Za-z])[A-Za-z0-9]{16}")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FORMS = _words(
    "value val string str text b base hex hash confirm confirmation header plain plaintext raw new old "
    "prod production live test dev staging pem json data encoded v"
)
_PASSWORDS = ("password", "passwords", "passwd", "passphrase", "passcode")
_SECRETS = (
    *("secret", "secrets", "credential", "credentials", "apikey", "apikeys", "accesskey", "secretkey"),
    *("privatekey", "privkey", "accesstoken", "authtoken", "apitoken", "refreshtoken", "idtoken"),
    *("sessiontoken", "csrftoken", "bottoken", "sessid", "sessionid"),
)
_SECRET_WORDS = _words("creds auth cookie cookies jwt bearer cvv cvc otp totp mnemonic")
_SECRET_PAIRS = frozenset({("security", "code"), ("seed", "phrase"), ("recovery", "phrase"), ("otp", "code")})
_SECRET_KEYS = _words(
    "api access secret private priv signing encryption decryption master auth license licence session ssh "
    "subscription account client app application service admin deploy hmac consumer shared functions webhook "
    "role aes jwt tls ssl"
)
_ORDINARY_KEYS = _words(
    "public pub publishable idempotency cache primary foreign sort partition object s row hash dedup dedupe "
    "lookup routing file storage item record unique index range shard group lock"
)
_SECRET_TOKENS = _words("access refresh api auth bearer session id oauth")
_ORDINARY_TOKENS = _words(
    "page next prev previous continuation pagination paging cursor sync delta resume max min per stop eos "
    "bos pad unk sep cls mask first last start end idempotency cancellation input output unexpected"
)
_ORDINARY_PASSES = _words("boarding day season first second single multi render forward backward by")
_LEADING = re.compile(r"(?:\A|_)(?:password|passwd|secret|api_?key)_")
_ABOUT_A_SECRET = _words(
    "id ids name arn path file url uri at date time type version policy algorithm ref env var"
)
_LETTERS_AND_DIGITS = re.compile(r"(?=[^0-9]*+[0-9])(?=[^A-Za-z]*+[A-Za-z]{2})\S{8,}")
_LOGINS = _words("db database user admin root smtp mail email ftp ssh proxy redis mysql pg login auth")
_IDENTIFIERS = re.compile(
    r"(?i)(?:order|invoice|tracking|shipment|ticket|receipt|imei|isbn|sku|serial|transaction|timestamp)"
    r"(?:[ _-]?(?:id|no|nr|num|number|ref)s?)?\W{0,6}\Z"
)

_PASSWORD, _SECRET, _TOKEN = NameRule("password"), NameRule("secret"), NameRule("token")
_TOKEN_OR_CURRENCY = NameRule(
    "token", spares=lambda value: type(value) is str and re.fullmatch("[A-Z]{2,5}", value)
)
_PAYMENT = re.compile(r"(?i)\A(?:approved|authori[sz]ed|declined|denied|pending|rejected)\Z|\A\{.*\bamount")
_HEADER_OR_PAYMENT = NameRule("secret", spares=lambda value: _PAYMENT.search(str(value)[:2000]))
_CARD = NameRule("card", re.compile(r"(?:[0-9][ .-]?){12,19}").fullmatch)


@lru_cache(maxsize=4096)
def rule_for(name: str) -> NameRule | None:
    words = [word.lower() for word in _WORDS.findall(name[-100:])]
    if "for" in words[1:]:
        words = words[: words.index("for", 1)]
    while len(words) > 1 and words[-1] in _FORMS:
        words.pop()
    before, last = ["", "", *words][-2:]
    if last.endswith(_PASSWORDS) or (last in ("pwd", "pass", "pw") and before in _LOGINS):
        return _PASSWORD
    if last == "authorization":
        return _HEADER_OR_PAYMENT
    if last == "token" and before in ("", "from", "to", "base", "quote"):
        return _TOKEN_OR_CURRENCY
    if last.endswith(_SECRETS) or last in _SECRET_WORDS or (before, last) in _SECRET_PAIRS:
        return _SECRET
    if (last == "token" and before not in _ORDINARY_TOKENS) or (
        last == "tokens" and before in _SECRET_TOKENS
    ):
        return _TOKEN
    if last in ("key", "keys") and before in _SECRET_KEYS:
        return _SECRET
    if last == "key" and before and before not in _ORDINARY_KEYS:
        return NameRule("secret", _RANDOM_RUN.search)
    if last == "pwd":
        return NameRule("password", lambda value: not value.startswith("/"))  # PWD is also a directory
    if last == "pass" and before not in _ORDINARY_PASSES:
        return NameRule("password", lambda value: len(value) > 3)  # also a count of tests
    if last == "pin":
        return NameRule("password", re.compile("[0-9]{4,12}").fullmatch)
    if last in ("card", "cardnumber", "creditcard") or (
        before in ("card", "cc") and last[:2] in ("nu", "no")
    ):
        return _CARD
    # As in PASSWORD_DB or api_key_openai: the value has to look the part.
    if last not in _ABOUT_A_SECRET and _LEADING.search("_".join(words)):
        return NameRule("secret", _LETTERS_AND_DIGITS.fullmatch)
    return None


def labels_an_identifier(label: str) -> bool:
    """Whether digits that follow `label` are an order number or the like, even if they could be a card."""
    return bool(_IDENTIFIERS.search(label[-40:].rpartition("\n")[2]))
