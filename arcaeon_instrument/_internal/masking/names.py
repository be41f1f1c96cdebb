"""Which names hold secrets, and which values can be secrets.

The last word of a name says what it holds: `api_key` holds a secret, and `key_count` does not. `Rules` adds
a user's own rules to these. `is_secret` then judges a value that stands under such a name, because
references, templates, types and prose stand there too.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from arcaeon_instrument._internal.masking.text import marker, pattern
from arcaeon_instrument.errors import InvalidInputError, InvalidTypeError

Rule = str | re.Pattern[str] | Callable[[str], str]


class NameRule(NamedTuple):
    kind: str
    fits: re.Pattern[bytes] | None = None  # If this is set, only a value that matches it is a secret.
    is_common: bool = False  # Code and prose also use the name for other things, as they do `token`.
    is_unsure: bool = False  # The place may not be a secret's at all, so the value must look random.
    is_certain: bool = False  # The place holds no prose, so even a sentence is a pass phrase.

    def unsure(self, condition: object = True) -> "NameRule":
        return self._replace(is_unsure=True) if condition else self

    def allows(self, value: bytes) -> bool:
        return self.fits is None or self.fits.match(value) is not None

    def in_text(self) -> "NameRule":
        return self.unsure(self.is_common)


RuleFor = Callable[[str], NameRule | None]


# Every name that has a rule contains one of these, so a text without them has no such name.
_STEMS = """pass pw secret token key auth cred cookie jwt bearer cvv cvc otp pin card cc_n ccn mnemonic phrase
    sig= signature= sessid sessionid _pat security psk"""
# These words say only which form of a secret a name holds, as in `password_hash`.
_FORMS = """value val string str text b base hex hash digest confirm confirmation header plain raw new
    plaintext old prod production live test dev staging pem json data encoded v"""
KEY_KINDS = """api access secret priv private signing encryption decryption master auth license licence ssh
    session subscription account client app application service admin deploy consumer shared preshared hmac
    functions webhook role aes jwt tls ssl"""
_LONG_RANDOM_RUN = pattern(rb"(?s).*?(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9])(?=[0-9]*+[A-Za-z])[A-Za-z0-9]{16}")
_NO_PAYMENT = pattern(rb"(?i)(?!(?:approved|authori[sz]ed|declined|denied|pending|rejected)\Z|\{.*\bamount)")
_CREDENTIALS = pattern(rb"(?i)(?:bearer|basic|token) \S|[\w+/=.-]{24,}\Z")
PASSWORD, SECRET = NameRule("password"), NameRule("secret")

# The first line that matches the last two words of a name, joined by _, gives its rule.
_RULES: dict[str, NameRule | None] = {
    r"(?:no|has|is|ask)_.*": None,
    r".*mnemonic": NameRule("secret", pattern(rb"(?!\S++(?: \S++){1,4}\Z)")),  # A wallet's is longer.
    r""".*(?:passwor[dt]s?|passwd|passphrase|passcode|(?:ssh|smtp|db|require|store)pass|bindpw)
    (?:db|user|admin|root|smtp|e?mail|ftp|ssh|proxy|redis|mysql|pg|login|auth)_(?:pwd?|pass)
    database_(?:pwd?|pass)""": PASSWORD,
    r""".*(?:secret|apikeys?|(?:access|secret|priv|private)key|sess(?:ion)?id|masterauth|cv[vc]|_psk)
    .*(?:access|auth|api|id|refresh|session|csrf|bot)token security_code
    (?:seed|recovery)_phrase otp_code""": SECRET,
    # In code, these keys are often those of a dict, as in SERVICE_KEY = "service.name".
    r"(?:service|session|role)_keys?": NameRule("secret", pattern(rb"(?![a-z]++(?:[._][a-z]++)++\Z)")),
    f"(?:{'|'.join(KEY_KINDS.split())})_keys?": SECRET,
    r".*_(?:secrets|credentials?|creds|auth|cookies?|jwt|bearer|t?otp)": NameRule("secret", None, True),
    r"(?:proxy|http|x|headers?)?_authorization": NameRule("secret", _NO_PAYMENT, True),
    r".*_authorization": NameRule("secret", _CREDENTIALS, True),  # A work authorization is no secret.
    r"(?:access|refresh|api|o?auth|bearer|session|id)_tokens?": NameRule("token"),
    r"""(?:page|next|prev|previous|continuation|pagination|paging|cursor|sync|delta|resume|max|min|per)_token
    (?:stop|[eb]os|pad|unk|sep|cls|mask|first|last|start|end|idempotency|cancellation|(?:in|out)put)_token
    (?:unexpected|sell|buy|from|to|base|quote|src|dst|in|out)_token
    (?:pub|public|publishable|idempotency|cache|primary|foreign|sort|partition|object|s|row|hash|dedupe?)_key
    (?:lookup|routing|file|storage|item|record|unique|index|range|shard|group|lock|host)?_key
    (?:boarding|day|season|first|second|single|multi|render|forward|backward|by|game)_pass""": None,
    # A token may also be a currency, or the address of one.
    r".*_token": NameRule("token", pattern(rb"(?!(?:[A-Z]{2,5}|0x[0-9a-fA-F]{40})\Z)"), True),
    r".+_(?:key|pat)": NameRule("secret", _LONG_RANDOM_RUN, True),
    r".*_pwd": NameRule("password", pattern(rb"(?!/)")),  # PWD is also a directory.
    r".*_(?:pass|pw)": NameRule("password", pattern(rb"(?s).{4}"), True),  # It is also a count of tests.
    r".*_pin": NameRule("password", pattern(rb"[0-9]{4,12}\Z")),
    r".*_(?:credit)?card(?:number)? c(?:ard|c)_n[uo].*": NameRule("card", pattern(rb"(?:\d[ .-]?){12,19}\Z")),
    r".*_(?:ids?|name|arn|path|file|ur[il]|at|date|time|type|version|policy|algo.*|ref|env|var|email)": None,
}
_ANY_RULE = pattern("|".join(f"({'|'.join(line.split())})" for line in _RULES))


@lru_cache(maxsize=4096)
def _built_in_rule(name: str) -> NameRule | None:
    if re.fullmatch(r"(?i)[?&](?:key|sig)|(?:[?&]|x-\w+-)signature", name):  # These are in a URL's query.
        return NameRule("secret", pattern(rb".{16}"))
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name[-100:])]
    if words[-3:] == ["public", "key", "token"]:  # Every .NET assembly has a `publicKeyToken`.
        return None
    if "for" in words[1:]:
        words = words[: words.index("for", 1)]
    while len(words) > 1 and words[-1] in _FORMS.split():
        words.pop()
    if line := _ANY_RULE.fullmatch("_".join(["", "", *words][-2:])):
        return list(_RULES.values())[(line.lastindex or 0) - 1]
    leads_with_a_secret = re.search(r"(?:\A|_)(?:password|passwd|secret|api_?key)_", "_".join(words))
    return NameRule("secret", pattern(rb"\S{8}"), is_unsure=True) if leads_with_a_secret else None


class Rules:
    """The built-in rules and a user's own: a string names a key, a pattern matches, a function rewrites."""

    def __init__(self, added: Rule | Iterable[Rule] = ()) -> None:
        self.names: set[tuple[str, ...]] = set()
        self.rewriters: list[Callable[[str], str]] = []
        self.added = list(added) if isinstance(added, Iterable) and not isinstance(added, str) else [added]
        for rule in self.added:
            self._add(rule)
        self.stems = frozenset(stem.encode() for stem in (*_STEMS.split(), *(own[-1] for own in self.names)))

    def for_name(self, name: str) -> NameRule | None:
        words = self.names and _split(name[-200:])
        if words and any(words[-len(own) :] == own or "".join(words) == "".join(own) for own in self.names):
            return NameRule("custom")
        return _built_in_rule(name[-100:])

    def _add(self, rule: object) -> None:
        if isinstance(rule, str):
            if not re.fullmatch(r"\w[\w .-]*", rule) or not _split(rule):
                advice = f"to match text, pass re.compile({rule!r})"
                raise InvalidInputError(f"redact: {rule!r} is not a key name; {advice}")
            self.names.add(_split(rule))
        elif isinstance(rule, re.Pattern) and isinstance(rule.pattern, str):
            self.rewriters.append(lambda text: rule.sub(lambda match: match[0] and marker("custom"), text))
        elif callable(rule):
            self.rewriters.append(rule)
        else:
            raise InvalidTypeError(f"redact takes key names, text patterns and functions, not {rule!r}")


def _split(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.split(r"[ ._-]+|(?<=[a-z])(?=[A-Z])", name) if word)


BUILT_IN = Rules()

# In a record such as {"name": "DB_PASSWORD", "value": ...}, one field labels another.
RECORD_MARKS = (b"sensitive", b"securestring", b"concealed")
CONTROL_WORDS = r"(?:[ _-]?(?i:input|field|text[ ]?box|box|again|here)\b|[ ]?\*|[ ]\(\w{1,12}\)){0,3}+"
_VALUE_KEY = pattern(r"\w{0,20}value|(text|input)|old|new|before|after|default|(from|to)")
_LABEL_KEY = pattern(r"\w{0,20}(?:name|key)|id|header|env|env_var|variable|parameter|setting|path")
_BROWSER_KEY = pattern(r"\w{0,20}(?:selector|element|label|locator|placeholder|field|xpath|css|target)")
_SECRET_FLAG = pattern(r"(?:is_?)?(?:sensitive|secret)=true|\w*type=(?:secure_?string|concealed|secret)")


def rule_for_field(key: str, label: str, value_key: str, rule_for: RuleFor) -> NameRule | None:
    """Return the rule that the field `key`, whose value is `label`, gives to its neighbour `value_key`."""
    key, value = key.lower(), _VALUE_KEY.fullmatch(value_key.lower())
    if not value or len(label) > 200 or (value[2] and key not in ("field", "setting")):
        return None
    if (key, label.lower()) == ("type", "password"):
        return PASSWORD
    if _SECRET_FLAG.fullmatch(f"{key}={label.lower()}") and not value[1]:
        return SECRET
    if not _BROWSER_KEY.fullmatch(key) and (value[1] or not _LABEL_KEY.fullmatch(key)):
        return None
    parts = re.split(r"""[\[\]'"]|:nth""", label)  # A selector such as input[name='password'] has several.
    return next(filter(None, (rule_for(re.sub(CONTROL_WORDS + r":?\Z", "", part)) for part in parts)), None)


# These are words in any style of joining, such as `user_name`, `self.getToken` and `X-Api-Key`.
WORDLIKE = pattern(
    rb"""(?x)(?:[-_./:]*+(?: (?<![A-Za-z])[a-z]{1,18}+(?![a-z]) | [A-Z]{1,14}+(?![a-z])
    | (?=[A-Z]{0,5}?[A-Za-z]{0,3}?[AEIOUaeiouy]|Str|Pwd)[A-Z]{1,6}+[a-z]{1,16}+(?![a-z])
      (?<![A-Z][^aeiouyndfsr]) ) (?:[0-9]{1,4}+(?=[-_./]))?)++[-_./]*+"""
)
# These have digits or odd cases and are still no secrets: names in code, versions, dates, colours and so on.
_CODE = pattern(
    rb"""(?x) [$@%]?[A-Za-z_]\w*+(?:(?:\.\#?|->|::)[A-Za-z_{]\w*+)++(?<![0-9A-Z][a-z0-9])(?<![a-z][A-Z])
    | _*+[a-z]++[0-9]{0,3}(?:_[a-z]++[0-9]{0,3}+)++ | _*+[A-Z][A-Z0-9]{0,14}+(?:_[A-Z0-9]{1,14}+)++ | \w+_t
    | [A-Za-z]{2,8}+_[A-Za-z]++[0-9]*+(?:[A-Z][a-z]{2,}+)++ | [0-9]{4}(?:_[a-z]++)++(?:_[0-9]++)?
    | (?:[A-Z]++[a-z]*+[0-9]++)++(?:[A-Z][a-z]{2,}+)++ | [a-z]{2,}+2[a-z]{2,}+ | [0-9]++(?:-[a-z]{3,}+|\*.*)
    | [\^~>=<v]*+[0-9]++\.[0-9][\w.-]*+ | [0-9]{4}-[0-9]{2}-[0-9T:.+Z-]++ | (?:0x|\#)[0-9a-fA-F]{1,8}U?L?
    | (?i:u?int|float|sha-?|base|utf-?|oauth|pkcs-?|rfc|[hre]s|ed|x)[0-9]++ | [(\[<].* | .*(?:[,;:]|://.*)
    | [\w.>-]*[a-z]{3}[(\[].* | ~?/[a-z]++/.* | [\w.+-]++@[a-z.-]+\.[a-z]{2,4} | [A-Za-z_]{4,}+=[0-9.]++
    | [a-z][a-z/-]++:v?[0-9]++\.[0-9][\w.-]*+ | [A-Z]\w++(?:::\w++)++.*"""
)
_RANDOM_SIGNS = pattern(rb"[0-9]|(?:[a-z][A-Z].{0,12}?){3}|[a-z]{19}|[A-Za-z][@$!#%^&*]++[A-Za-z]")
PATH = rb"(?:(?:~|\.\.?)|/[A-Za-z][a-z]{2,}+(?=/))(?:/\.?[A-Z]?[a-z][a-z0-9_.-]*+)++/?"
# These are well-known programs whose names are not also words that a pass phrase may start with.
_PROGRAMS = rb"""(?:ba|da|z)?sh sudo su rm mv cp dd ls nc ssh scp rsync curl wget git docker kubectl helm
    aws az gcloud gh terraform python[23]? pip3? pytest uvx? node np[mx] perl php psql mysql(?:dump)? pg_\w++
    chmod chown mkfs reboot shutdown systemctl pkill killall xargs env eval exec getent grep sed awk"""
PROGRAMS = b"(?:%b)" % b"|".join(_PROGRAMS.split())
COMMAND = pattern(PROGRAMS + rb"(?!\S)|(?:make|go|cargo|yarn) (?:run|test|build|install|deploy|clean)\b")
REFERENCE = pattern(
    rb"""(?sx) \$(?:[A-Z_][A-Z0-9_]*+|[a-z_][A-Za-z_]*+[0-9]?|[0-9@*]|env:\w++)(?:(?:[./]|->)\S*+)? | \$[({].*
    | \{\{.*\}\} | \{%.* | \#?\{[A-Za-z_][^{}"':]*+(?::[.,<>0-9]++[a-z]?)?\}(?:&\w++|[,.)\[]++)? | %\w++%
    | (?:/[A-Za-z][a-z]++(?=/))*+(?:/?%(?:\(\w++\))?[sr](?:(?!%[(sr])\W)?)++ | <%.*
    | (?:<[A-Za-z_ -]++>?:?)++ | \[masked:\w++\] | (?:\$[a-z_]++){2,}+
    | arn:aws:\S++ | projects/[^\s/]++/secrets/\S*+ | """
    + PATH
)
_PLACEHOLDER = pattern(
    rb"""(?ix) null|none|nil|true|false|yes|no|undefined|required|optional|added|removed|\\N|&nbsp;?|\W*+|x++
    | (?:\W|%5B)?(?:redact(?:ed)?|hidden|filtered|masked|sensitive|placeholder|empty|unused)(?:\W|%5D)?
    | [a-z-]*not-(?:set|needed|provided) | your(?:[-_ ][a-z]++[0-9]?)++ | [a-z_-]*[-_](?:xxx++|example)
    | arg|val|value|file(?:name)?(?:\|[a-z]++)*+ | x-[a-z-]*(?:key|token) | [a-z_]*_(?:name|id)
    | .*(?:\.\.\.|\xe2\x80\xa6|\*\*\*) | (?:files|compat|db[ ]files)(?:[ ][a-z]++)*+
    | (?-i: \\++(?:f[BIR5\[].*|-.*|e) )  # These are the escapes of a manual page.
    | (?-i: \^[\[(\\].*\$ | qr/.* | \[[a-z]++(?:\|[a-z]++)++\]? )  # These are patterns and choices.
    | (?-i: _[A-Z] | [\w.]*PrivateKey | (?:Optional|Union|[Ll]ist|[Dd]ict)\[.* )  # These are types.
    | (?-i: (?:bool|int|str)=.* | (?:_|(?:self|this|cls)\._?)[a-z][a-z_.]*+ | await )  # These are code.
    | [^\s;&|>]*\.(?:pem|key|txt|json|p12|ya?ml)
    | (?:str|string|bytes|bool|boolean|int|integer|number|any|object|text)\??
    | \.[*+].* | SecretStr|blob|bytea | (?:n?(?:var)?(?:char|binary)2?|character[ ]varying)(?:\(\w++\))?"""
)
COMMON_WORD = pattern(
    rb"(?i)(?<!\S)(?:an?|the|to|of|is|are|was|for|if|in|or|and|not|be|with|your|as|by|on|must|that|it|await"
    rb"|which|but|only|may(?:be)?|can|will|has|should|requires|command"
    rb"|new|password|secret|token|key|optional|required|options?|flag|argument)(?![^\s,.:])"
)
# Among several words, these are signs of a command, an expression or a prompt, and those of a sentence.
_NO_PHRASE = pattern(rb" [-/~$%{|=(+]|[:=] ?\Z")
_SENTENCE = pattern(rb"\. ?\Z|(?i:password|secret|token|key|\bmust\b)|\A[A-Z][a-z]++ [a-z]")
_STRONG = pattern(rb"(?=.{0,60}?[0-9][A-Za-z].{0,60}?[0-9])(?:[\w+=!#%^*@.-]{8,}+|[A-Za-z0-9+/=]{32,}+)")
_ID = pattern(rb"(?:[a-z]++[-_]|0x)?[0-9a-f-]++|[A-Z0-9_-]++|[a-z]{2,4}_[A-Za-z0-9]++|.*\.[a-z]{2,5}")


def looks_random(value: bytes) -> bool:
    """Return whether a value is one word that is neither a word of a language nor a name in code."""
    start = value[:200]
    if len(start) < 6 or len(value.split()) > 1 or start.lower() == start.upper() or _CODE.fullmatch(start):
        return False
    is_words = WORDLIKE.fullmatch(start) and not re.search(rb"[0-9]", start)
    return _RANDOM_SIGNS.search(start) is not None and not is_words


def is_strong(value: bytes) -> bool:
    """Return whether a value is too random to be a command, a path, an address or a usual kind of id."""
    return _STRONG.fullmatch(value) is not None and not _ID.fullmatch(value)


def is_prose(value: bytes, *, is_certain: bool = False) -> bool:
    if b" " not in value:
        return False
    return bool(
        _NO_PHRASE.search(value) or COMMAND.match(value) or (not is_certain and _SENTENCE.search(value))
    )


def is_secret(value: bytes, rule: NameRule) -> bool:
    """Return whether a value in a text is a secret, given the rule of the name that labels it."""
    if REFERENCE.fullmatch(value) or _PLACEHOLDER.fullmatch(value) or not rule.allows(value):
        return False
    if rule.is_unsure:
        return looks_random(value) or rule.kind == "card"
    return rule.kind == "custom" or not is_prose(value, is_certain=rule.is_certain)
