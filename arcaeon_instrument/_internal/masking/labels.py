"""Secrets that a text labels: in settings, JSON, reprs, headers, flags, XML, records and browser code.

The steps are the same for every format. `find_labels` finds the names of secrets. `find_labelled` reads what
follows a name, to learn where the value starts and how likely it is to be a literal. `shell.literal_at` then
bounds the value.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import product, repeat

from arcaeon_instrument._internal.masking import names
from arcaeon_instrument._internal.masking.names import (
    COMMON_WORD,
    SECRET,
    WORDLIKE,
    NameRule,
    RuleFor,
    is_secret,
)
from arcaeon_instrument._internal.masking.shell import WORD, literal_at
from arcaeon_instrument._internal.masking.text import Found, Runnable, line_around, pattern

Label = tuple[int, int, NameRule]  # These are the start and end of a name, and its rule.
Field = tuple[str, int]  # These are a field's key and the offset of its value.

_NAME_BYTES = bytes(byte for byte in range(256) if byte > 127 or chr(byte).isalnum() or byte in b"_.-")
_REST = rb"[\w.\x80-\xff-]{0,40}(?<![.-])(?: (?i:code|phrase|number)(?=[\s:*]*[:=|,\n<0-9]))?"
# Some common words have a stem but no built-in rule. They are quicker to pass over than to look up.
_ENDINGS = "|".join(sorted({word[-2:] for word in names.KEY_KINDS.split()})).encode()
_PLAIN_KEYS = rb"keys(?<![A-Z].{4})(?<![A-Z].{5})(?<!(?:%b)keys)(?<!(?:%b)[ ._-]keys)" % (_ENDINGS, _ENDINGS)
_ORDINARY = rb"(?!keyw|%b|author(?!i)|ping)" % _PLAIN_KEYS
_NAME_END, _QUICK_NAME_END = pattern(_REST), pattern(_ORDINARY + _REST)
_WORD_BEFORE = pattern(rb"(?:[A-Za-z]{1,12}+ |[?&])\Z")


def find_labels(text: bytes, stems: list[int], rule_for: RuleFor, *, has_own_names: bool) -> list[Label]:
    """Return the names of secrets, given the offsets of the stems that such names contain."""
    labels, end = [], 0
    name_end = _NAME_END if has_own_names else _QUICK_NAME_END
    for rest in filter(None, map(name_end.match, repeat(text), stems)):
        if (at := rest.start()) >= end:
            earliest, end = at - 60 if at > 60 else 0, rest.end()
            start = earliest + len(text[earliest:at].rstrip(_NAME_BYTES))
            start += text[start - 1 : start + 1] in (b"\\n", b"\\t")
            rule = rule_for(text[start:end].decode("utf-8", "replace"))
            # A stem may need what stands before it, as in "API key" and "?sig".
            is_bare = not rule and start == at and text[end : end + 1] != b"."
            if is_bare and (before := _WORD_BEFORE.search(text, max(0, at - 13), at)):
                start = before.start() if before[0].endswith(b" ") else at
                rule = rule_for(text[before.start() : end].decode("utf-8", "replace"))
            if rule:
                labels.append((start, end, rule))
    return labels


_WORD_DIFF = pattern(rb"\[-(\S{1,200}?)-\]\{\+(\S{1,200}?)\+\}")
_CHANGE = pattern(rb"(?:\([a-z ]{1,30}\))? {1,40}(?:->|=>|\xe2\x86\x92|to) ")
_OPENS_DATA = pattern(rb"""[\[{(]++(?:\s|b?["'\]})]|\w++ ?[:=,])""")
_IN_BRACKETS = pattern(
    rb"""(?x)\s*+(?: ([\[{(]) | ([\]})]) | , | (?:"[^"\n]*+"|'[^'\n]*+'|[\w.-]++)[ ]?[:=]
    | [\w.-]++(?=\s*+[,\]})]) | (?=[bNE]?["']) )"""
)
_NESTED_LINE = pattern(rb"(?:[|>][+-]?)? *+\r?\n( *+)(?:- )?([\w./-]{1,200}+:(?: ++|(?=\s)))?")
_LINE_END = pattern(rb"[ \t]*+(?:\r?\n|\Z|#|\\n|(?:;|&&|\|\|) )")


def _secret_between(text: bytes, start: int, end: int, rule: NameRule) -> list[Found]:
    is_only_a_prefix = end - start < 10 and text.startswith(b"...", end)  # Manuals write `sk-...`.
    return [Found(start, end, rule.kind)] if is_secret(text[start:end], rule) and not is_only_a_prefix else []


_PART = pattern(rb"(?:[\w.-]++=(?=[^\s;]))?([^\s;]++)")


def _parts(text: bytes, start: int, end: int, rule: NameRule) -> list[Found]:
    """Find an unquoted value of several words. To a shell, the words after the first are a command."""
    first, *others = _PART.finditer(text, start, end)
    sure = [first.span(), *(part.span(1) for part in others if names.looks_random(part[1]))]
    return [Runnable(start, end, rule.kind), *(Found(*span, rule.kind) for span in sure)]


def _values_at(text: bytes, at: int, rule: NameRule) -> list[Found]:
    """Find the value that starts here. That includes both sides of a change, and all that brackets hold."""
    if diff := _WORD_DIFF.match(text, at):
        return [Found(*diff.span(side), rule.kind) for side in (1, 2)]
    if _OPENS_DATA.match(text, at):
        return _in_brackets(text, at, rule.unsure())
    start, end, after = literal_at(text, at)
    has_a_strong_word = any(map(names.is_strong, text[start:end].split()[:8]))
    finds = _secret_between(text, start, end, rule._replace(is_unsure=False) if has_a_strong_word else rule)
    if change := _CHANGE.match(text, at) or _CHANGE.match(text, after):
        start, end, _ = literal_at(text, change.end())
        finds += _secret_between(text, start, end, rule.unsure(b"to" in change[0]))
    return finds


def _in_brackets(text: bytes, at: int, rule: NameRule) -> list[Found]:
    """Find the string literals up to the closing bracket, or up to anything that is not data."""
    finds, depth = [], 0
    while token := _IN_BRACKETS.match(text, at):
        depth, at = depth + bool(token[1]) - bool(token[2]), token.end()
        if not token[0].strip():
            start, end, after = literal_at(text, at)
            finds += _secret_between(text, start, end, rule)
            at = max(after, at + 1)
        elif rule.is_certain and (number := token[0].strip()).isdigit() and len(number) >= 4:
            finds += _secret_between(text, at - len(number), at, rule)
        if not 0 < depth < 6:
            break
    return finds


def _in_nested_lines(text: bytes, at: int, indent: int, rule: NameRule, *, keyed: bool) -> Iterator[Found]:
    """Find the values that stand alone on the lines under a YAML key. Only `keyed` lines may have keys."""
    while (line := _NESTED_LINE.match(text, at)) and len(line[1]) > indent and (keyed or not line[2]):
        start, end, after = literal_at(text, line.end())
        if _LINE_END.match(text, after):
            yield from _secret_between(text, start, end, rule)
        at = line_around(text, after, len(text))[1]


# These lead from a name to its value: assignment, XML, browser code, a list, SQL's `IN`, and a space.
_SEPARATOR = pattern(
    rb"""(?x) (?:[ ]\([a-z]{1,12}\))? (?P<closed>["'`]\]?|\*\*|\])? [ \t]{0,40}+
        (?::[ ][\w.\[\]&|\ ]{1,30}?[ ](?==[ ]["']))?
        (?P<sign>=>|:=|:-(?=\w)|\??=(?![=~])|:(?!:)|%%3[AaDd]) (?:\*\*(?=[ ]))?
        (?(closed)\s{0,200}+|[ \t]{0,40}+)
    | (?:(?:[ ][\w:]{1,30}="[^"<>]{0,200}+"){0,5}>|</\w++>\s{0,40}<(?:value|string)>) (?:<!\[CDATA\[)?
        (?P<element>[^<\n]{1,4096}?)(?:\]\]>)?</
    | %b :? (?: (?P<browser> ["'\]/i)}\ ]{1,8}+ (?:,[ ]exact(?::[ ]true[ ]\}|=True)\))?
            \.(?:fill|type|send_?[kK]eys|press_?[sS]equentially|setValue)\(
          | ["'\]]{1,3}\)\.value[ ]?=[ ]? | "(?:[ ]\w++){0,4}[ ]value=
          | "(?:[ ]\[[\w=]{1,30}\]){0,5}:\n[ ]++-[ ]/placeholder:.*\n[ ]++-[ ]text:[ ]
          | "(?:[ ]\[[\w=]{1,30}\]){1,5}:[ ] )
        | (?P<listed>["'\]]{1,3},\s{0,200}+(?=b?["'])) )
    | (?P<among>["`\]]?\s{1,40}+(?i:(?:not[ ])?in)\s{0,40}+(?=\())
    | (?P<spaced>[ \t]{1,20}+)(?P<verb>(?:is|was|to|changed[ ]from|set[ ]to):?[ ])?"""
    % names.CONTROL_WORDS.encode()
)
_PAIR_START = pattern(rb"""(?:(define|fill|type|[sp][eu]tenv)?\(|\[\[|\], ?\[)\s*+b?["'][^\s,]{0,40}\Z""")
_SETS = pattern(rb"(?i)set|chang|updat|rotat|switch")
_SQL_STRING = pattern(rb"'[^'\n]{1,200}+'(?!\w)")
_COOKIE = rb"""(?!(?i:path|domain|expires|max-age|samesite)=)[\w.%!#*+~-]++=(?![$(]|%s)"""
_COOKIE += rb"""(?:"[^\s"]*+"|[^\s;"'`\\(]++(?!\())"""
COOKIES = rb"""["']?(%b(?:; ?(?![A-Z_]++=%b)%b)*+)""" % (_COOKIE, names.PATH, _COOKIE)
_COOKIES = pattern(COOKIES)
_PARAMETER = rb"""\w++=(?:"[^"\n]{0,500}+"|[\w/+=.%-]++(?:;[\w-]++(?=[;,]))*+)"""
_CREDENTIALS = pattern(
    rb"""["']?((?i:bearer|basic|token|digest|negotiate|ntlm|oauth|(?:api-?)?key|bot|ssws|splunk|aws4-\S++) """
    rb"(?:%b(?:, ?%b)++|(?P<token>%b)))" % (_PARAMETER, _PARAMETER, WORD)
)


def find_labelled(text: bytes, labels: list[Label]) -> Iterator[Found]:
    done = 0
    for start, end, rule in labels:
        if start >= done and (separator := _SEPARATOR.match(text, end)):
            lead = text[line_around(text, start, 100)[0] : start]
            for found in _after_name(lead, text[start:end], separator, rule):
                done = max(done, found.end)
                yield found


def _after_name(lead: bytes, name: bytes, separator: re.Match[bytes], rule: NameRule) -> Iterable[Found]:
    """Find the value of a name. `lead` is what stands before the name on its line."""
    text, at = separator.string, separator.end()
    is_flag = name.startswith(b"-") and not lead.endswith(b"\\")  # Markup escapes a hyphen inside a word.
    if separator["element"]:
        is_a_tag = lead.endswith((b"<", b":", b">"))
        return _secret_between(text, *separator.span("element"), rule.in_text()) if is_a_tag else []
    if separator["among"]:
        is_a_loop = lead.split()[-1:] == [b"for"]  # A loop mostly goes over the names of secrets.
        return _in_brackets(text, at, rule.in_text().unsure(is_a_loop)._replace(is_certain=True))
    if separator["browser"] or b'textbox "' in lead:
        return _values_at(text, at, rule)
    if separator["listed"] and not is_flag:  # The name and its value must be alone in their brackets.
        pair, (start, end, after) = _PAIR_START.search(lead), literal_at(text, at)
        if text[start : end - 1] == name[:-1]:
            return []  # These are two names, such as ("password1", "password2").
        if not pair or not text[after : after + 40].lstrip().startswith((b")", b"]")):
            return []
        rule = rule.unsure(not pair[1])
    elif separator["spaced"] and (separator["verb"] or not is_flag):
        is_setting = (b"_" in name and not lead.startswith(b"#")) or name == b"masterauth"
        is_sql = rule == names.PASSWORD and _SQL_STRING.match(text, at)
        if separator["verb"] == b"to " and rule.kind != "password" and not _SETS.search(lead):
            return []  # This is a sentence such as "convert the private key to PKCS#8".
        introduces = separator["verb"] or is_setting or (rule == names.PASSWORD and name != b"passwd")
        return _values_at(text, at, rule.unsure(not is_sql)) if introduces else []
    elif (is_flag and text.startswith((b"-", b"'--", b'"--'), at)) or (name, separator["sign"]) == (
        b"PASS",
        b":",
    ):
        return []  # The flag takes no value, or the line is the verdict of a test.
    elif not separator["closed"] and lead.count(b'"') % 2 and text.startswith(b'"', at):
        rule = rule.unsure()  # The quote may end a prompt, as in input("Password: ").
    if b"cookie" in name.lower() and (cookies := _COOKIES.match(text, at)):
        is_quoted = cookies.start(1) > at or lead.endswith((b'"', b"'"))
        return [Found(*cookies.span(1), rule.kind)] if is_quoted else _parts(text, *cookies.span(1), rule)
    if header := _CREDENTIALS.match(text, at):
        token = header["token"] or b"parameters"
        is_plain = token.isalnum() and len(token) > 2 and not COMMON_WORD.search(token)
        is_real = is_secret(token, SECRET.unsure(not is_plain or b"uthorization" not in name))
        return [Found(*header.span(1), rule.kind)] if is_real else []
    if separator["sign"] == b":" and not lead.strip(b" -") and _NESTED_LINE.match(text, at):
        return _in_nested_lines(text, at, len(lead), rule.unsure(text[at] not in b"|>"), keyed=False)
    return _assigned(lead, name, separator, rule)


_STARTS_A_LINE = pattern(rb"[ \t<>+-]*+|(?:export|set|[A-Z][a-z]++(?: [a-z]++)?) ")
_PHRASE = rb"(?:[a-z]++(?: [a-z0-9][\w#-]*+){1,23}+|[A-Z][a-z]++(?: [A-Z0-9][\w#-]*+){1,5}+)"
_WHOLE_PHRASE = pattern(_PHRASE + rb"(?=[ \t]*+(?:\r?\n|\Z|#|; |&& |\|))")
# A few words in the case of a sentence are a pass phrase, unless they describe a password or a fault in it.
_SHORT_SENTENCE = pattern(
    rb"(?![\w ]{0,80}?(?i:\bpass|secret|auth|\btoo |valid|incorrect|wrong|missing|match|denied|fail|expired))"
    rb"""[A-Z][a-z]++(?: [a-z0-9]++(?:#\w++)?){1,3}+(?=["']|[ \t]*+(?:\r?\n|\Z|#))"""
)
_UP_TO_A_SEMICOLON = pattern(rb"\w++(?: \w[\w-]*+){1,8}+(?=;\w|;?\Z)(?=;)")
# In a .env file, a value runs to the end of its line. Options, paths and calls are signs of code.
_STARTS_A_SETTING = pattern(
    rb"""(?:.*(?:echo|printf) ["']|\S*\.env[\w.]*+:|\s*+- |[<>] |[+-])?(?:export )?"""
)
_REST_OF_A_SETTING = pattern(
    rb"""(?x) (?:[^\s;&|"'`]|\b['&]\b){1,200}+
    ((?: [ ]{1,3}+(?![-$~.\#(]) (?:[^\s;&|<>"'`/=]|\b['&]\b){1,80}+ (?<!\.py|\.sh|\.js)(?<!\)) ){1,23}+)
    (?=[ \t]*+(?:\r?\n|\Z|\#|["'][ ]?>))"""
)
_TAKES_NO_SECRET = pattern(rb"(?:\A|[;&|(] ?|sudo |git )(?:[ef]?grep|rg|ag|rm|cat|ls|cp|mv|man) [^;&|]*+\Z")
_TYPE_OR_MEMBER = pattern(
    rb"[\w.]*(?:Str|String|Bytes|Buffer|Types?|Keys?|Token|Field|Credentials?|Config)"
    rb"|(?:[a-z_]\w*+\.)++[A-Za-z_]++|[a-z]++(?:[A-Z][a-z]{2,}+)++"
    rb"|(?:[A-Z][a-z]{2,}+){3,}+|[A-Z]{3,}+[a-z]{3,}+(?:[A-Z][a-z]++)*+"
)


def _assigned(lead: bytes, name: bytes, separator: re.Match[bytes], rule: NameRule) -> list[Found]:
    """Find the value of an assignment. A plain word counts only where it is unlikely to be a variable."""
    text, at = separator.string, separator.end()
    start, end, after = literal_at(text, at)
    value, is_quoted = text[start:end], start > at
    is_words = value == name.rpartition(b".")[2] or WORDLIKE.fullmatch(value) is not None
    is_telling = name.isupper() or lead.endswith((b"?", b"&")) or not rule.is_common
    if lead.endswith(b";") and (setting := _UP_TO_A_SEMICOLON.match(text, at)):  # It is a connection string.
        return _secret_between(text, *setting.span(), rule)
    is_tight = separator[0] == b"=" or name.startswith(b"-")
    is_an_argument = text[after : after + 1] in (b",", b")") or lead.endswith((b"(", b", "))
    rule = rule._replace(is_certain=is_tight and is_telling and not is_an_argument)
    is_an_option = separator["spaced"] or name.startswith(b"--")
    if rule.is_certain and value and not is_an_option and _STARTS_A_SETTING.fullmatch(lead):
        words = _REST_OF_A_SETTING.match(text, at)
        if words and not names.COMMAND.match(words[1].lstrip()) and is_secret(words[0], rule):
            return _parts(text, at, words.end(), rule)
    if value.isdigit() and not is_quoted:  # In JSON, the marker of a number needs quotes.
        quote = separator["closed"] if separator[0].rstrip() in (b'":', b"':") else b""
        is_long = len(value) >= (3 if b"cv" in name.lower() else 6 if rule.is_common else 4)
        return [Found(start, end, rule.kind, quote)] if is_long and is_secret(value, rule) else []
    # The value may only name a secret, as in `PASSWORD = "password"` and `key=API_KEY`.
    is_a_variable = value.isupper() or b"." in value or (b"_" in value and not is_quoted and name.islower())
    repeats_the_name = value.lower().translate(None, b"_.-") in name.lower().translate(None, b"_.-")
    if is_words and (repeats_the_name or (is_a_variable and names.BUILT_IN.for_name(value.decode()))):
        return []
    if name in (b"--secret", b"-secret") and re.fullmatch(rb"[a-z\\-]*-secrets?", value):
        return []  # The option says which stored secret is meant.
    is_equation = separator["sign"] != b":"
    may_be_a_setting = is_telling and _STARTS_A_LINE.fullmatch(lead) and not (is_equation and lead.isspace())
    may_be_a_phrase = rule == names.PASSWORD and (is_quoted or (may_be_a_setting and not is_tight))
    if may_be_a_phrase and (words := _SHORT_SENTENCE.match(text, start)):
        phrase_end = max(end, words.end())  # Inside quotes, neither `#` nor an apostrophe ends the value.
        if not COMMON_WORD.search(text[start:phrase_end]):
            return [Found(start, phrase_end, rule.kind)]
    if is_quoted:  # A raw string is mostly a regular expression.
        return [] if text.startswith(b"r", at) and rule.is_common else _values_at(text, at, rule.in_text())
    if is_tight or separator[0].lower() == b"%3d":
        is_an_operand = separator["spaced"] and (
            value.isupper() or COMMON_WORD.search(value) or b"://" in value or _TAKES_NO_SECRET.search(lead)
        )
        return _values_at(text, at, rule.unsure(not is_telling or is_an_argument or is_an_operand))
    # What is left is `name: value` or `name = value`, which is a setting only if it fills its line.
    phrase = _WHOLE_PHRASE.match(text, at) if may_be_a_setting else None
    if phrase and not COMMON_WORD.search(phrase[0]) and not (separator[0] == b" : " and lead.isspace()):
        return _secret_between(text, *phrase.span(), rule)
    is_a_name = (is_equation and b"_" in value) or (rule.kind != "password" and value[:1].isupper())
    is_code = _TYPE_OR_MEMBER.fullmatch(value) or (is_words and is_a_name)
    is_sure = (may_be_a_setting and _LINE_END.match(text, after) and not is_code) or rule.kind == "custom"
    return _values_at(text, at, rule.unsure(not is_sure))


_KEY_BEFORE = pattern(
    rb"""(?<![\w\[-])["']?([\w-]{1,30}+)["']? {0,20}+[:=] {0,20}+["']?([^\n"':=,]{0,60}+(?:=["']?)?)\Z"""
)
_FLAG = pattern(rb"""(\w{1,40}+)["']? {0,20}+[:=] {0,20}+((?i:true))""")
_FIELD = pattern(rb"""["']?([\w-]{1,40}+)["']?[ \t]*+[:=][ \t]*+""")
_IN_A_LINE = pattern(rb"""([{(<])|([})]|(?<![-=])>)|\b(\w++)["']? ?[:=] ?|(?<=[:=,\[ ])"[^"]*+"(?! ?:)""")


def find_in_records(text: bytes, starts: list[int], rule_for: RuleFor) -> Iterator[Found]:
    """Find the values that another field of their record labels. Each start is a word that may be a label."""
    for at in starts:
        if not (own := _FLAG.match(text, at) or _KEY_BEFORE.search(text, line_around(text, at, 100)[0], at)):
            continue
        rest = re.split(rb"""[\r\n"',}>]""", text[at : at + 60])[0] if own.end() == at else b""
        key, label = own[1].decode(), (own[2] + rest).decode("utf-8", "replace").strip()
        is_manifest = (key, label) == ("kind", "Secret")
        if not is_manifest and not names.rule_for_field(key, label, "value", rule_for):
            continue
        # The record is first read forwards, and then backwards if that gave no value.
        for walk, step in product((_on_the_line, _on_other_lines), (1, -1)):
            has_a_value = False
            for other, start in walk(text, own.start(1), step):
                if other == key:
                    break  # This is the next record.
                if is_manifest and other in ("data", "stringData"):
                    indent = start - line_around(text, start)[0] - len(other) - 1
                    yield from _in_nested_lines(text, start, indent, SECRET, keyed=True)
                    yield from _in_brackets(text, start, SECRET)
                elif rule := names.rule_for_field(key, label, other, rule_for):
                    has_a_value = True
                    yield from _values_at(text, start, rule.in_text())
            if has_a_value:
                break


def _on_the_line(text: bytes, at: int, step: int) -> Iterator[Field]:
    """Yield the fields that are within the same brackets as this key, going right (1) or left (-1)."""
    start, end = line_around(text, at, 600)
    depth = 0
    for token in list(_IN_A_LINE.finditer(text, *((at + 1, end) if step > 0 else (start, at))))[::step]:
        depth += step * (bool(token[1]) - bool(token[2]))
        if depth < 0:
            return
        if token[3] and depth == 0:
            yield token[3].decode(), token.end()


def _on_other_lines(text: bytes, at: int, step: int) -> Iterator[Field]:
    """Yield the fields that start in the same column as this key, going down (1) or up (-1)."""
    start, end = line_around(text, at)
    lead = text[start:at].rstrip(b"\"'")
    column = len(lead)
    for _ in range(100):
        if (step > 0 and end >= len(text)) or (step < 0 and (start == 0 or lead.strip())):
            return  # Whatever stands before a key, such as "- " or "{", starts its record.
        start, end = line_around(text, end + 1 if step > 0 else start - 1, 1 << 16)
        lead = text[start : start + column]
        is_inside = not lead.strip() or (step < 0 and lead.endswith((b"- ", b"{")))
        if is_inside and (field := _FIELD.match(text, start + column, end)):
            yield field[1].decode(), field.end()
        elif lead.strip() or start + column >= end or text[start + column] not in b" \t-]}":
            return
