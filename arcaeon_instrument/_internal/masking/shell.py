"""What a shell makes of a text: where a value ends, what is a command, and what is piped to a program.

The other modules bound their values with `literal_at`, so that a mask never takes a command that follows.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from arcaeon_instrument._internal.masking import names
from arcaeon_instrument._internal.masking.text import Found, Runnable, line_around, pattern

# A shell starts another command at an operator. One with no space around it may be part of a password.
_OPERATOR = rb"[;&|]{1,3}+(?:\s|[a-z./~][a-z0-9_./-]{0,80}+(?:[\s;]%b))|\$[({]"
NEXT_COMMAND = pattern(rb" ?(?:%b|`[a-z]++[ `])| [;&|>]" % (_OPERATOR % b""))
_WORD_END = _OPERATOR % rb"|\Z" + rb"""|[&;,] ?[\w .-]{1,40}=|\\{1,16}+[nr"']|%26|</|<br|>>?/"""
# Only an encoded value is longer than 200 characters, so a refused word is never read far.
WORD = rb"""(?:(?!%b)[^\0- "'`]){1,200}+(?:(?:[\w+/.-]|%%(?!26|3[AaDd]))++={0,2})?""" % _WORD_END
_LITERAL = pattern(
    rb"""(?x) (?:[burNE]|(?P<format>f(?=.[^"'\n]{0,200}\{)))? (?P<quote>"{3}(?=\w)|'{3}(?=\w)|["'`])
      (?P<quoted>(?:(?!(?P=quote))[^\\\n]|\\.|(?P=quote){2}(?=\w)|\n(?=[\w+/=]{16})){0,16384}+)
      (?P=quote)(?![\w$]) | (?:b?["'`])?(?P<word>(?-x:%b))"""
    % WORD
)
# This is a call, a subscript or a generic type, whose bracket closes or whose name is made of words.
_EXPRESSION = pattern(
    rb"""(?x) [(\[{*&!@<-]*+ (?: [A-Za-z_$](?:[\w$.\#?]|->|::)*+
      [(\[{<] (?:.*[)\]}>(\[{]|[a-z_]\w*_\w++,)?[,;:]*+\Z
    | (?=[\w$.>:-]*?[a-z]{3}) (?:[\w$.\#?]|->|::)++ [(\[] )"""
)


def literal_at(text: bytes, at: int) -> tuple[int, int, int]:
    """Return the start and end of the value here, and the end of its closing quote. Code has no value.

    A value whose quote is never closed is one word.
    """
    if not (match := _LITERAL.match(text, at)):
        return at, at, at
    if word := match["word"]:
        is_code = _EXPRESSION.match(word) or names.REFERENCE.fullmatch(word)
        end = match.start("word") + (0 if is_code else len(word.removesuffix(b"):").rstrip(b",;.)}]>")))
        return match.start("word"), end, end
    start, end = match.span("quoted")
    if match["format"] or (match["quote"] == b"`" and not names.looks_random(match["quoted"])):
        return start, start, match.end()
    command = NEXT_COMMAND.search(text, start, end)
    return start, command.start() if command else end, match.end()


# This is a command between operators, or a command or a redirection at the end of a value.
_FILE = rb"(?:[./~][\w./-]{2,}+|\w[\w./-]{0,80}\.[a-z]{2,4}[0-9]?\b|[a-z]{2,}+/[\w./-]{2,}+)"
_COMMAND = rb"(?:%b|(?:[a-z]{2,}+|[A-Z][a-z]{2,}+)(?:[-_][A-Za-z][a-z]++)*+|%b)" % (_FILE, names.PROGRAMS)
_INNER_COMMANDS = pattern(
    rb"(?:[;&|]{1,2}%b(?=[;&|]))++(?:[;&|]++%b\Z|[;&|]++)|(?:[;|]|&&)\|?%b\Z|(?:&|>>?|<)%b\Z"
    % (_COMMAND, _COMMAND, _COMMAND, _FILE)
)
_WRITTEN = pattern(
    rb"""\b(?:cat|tee)\b[^\n|;&<]{0,200}+<<-? ?["']?(\w++)[^\n|;&]*+\n(?:(?!\s*+\1\n).*+\n)*+"""
    rb"""|\b(?:echo|printf) (?:"[^"]*+"|'[^']*+') ?>"""
)


def around_commands(text: bytes, finds: list[Found], *, is_a_file: bool) -> Iterator[Found]:
    """Take out of an argument's finds whatever a shell would run, whichever rule found it."""
    # Finding what the command writes to a file reads the whole text, so it is done only if it matters.
    may_run = not is_a_file and Runnable in map(type, finds)
    written = [at for each in _WRITTEN.finditer(text) for at in each.span()] if may_run else []
    for found in finds:
        if may_run and type(found) is Runnable and bisect_right(written, found.start) % 2 == 0:
            continue
        start = found.start
        is_quoted = text[start - 1 : start] == text[found.end : found.end + 1] in (b'"', b"'")
        for command in () if found.kind == "custom" else _INNER_COMMANDS.finditer(text, start, found.end):
            if is_quoted and command[0].istitle() and b"." not in command[0]:
                continue  # 'Summer;Winter' is more likely a password.
            if command.start() > start:
                yield found._replace(start=start, end=command.start())
            start = command.end()
        if start < found.end:
            yield found._replace(start=start)


# A variable is run if it stands where a program's name does, is piped to a shell, or is given to `eval`.
_RUN_VARIABLE = pattern(
    r"""(?x) (?: (?:\A|(?<!\\)\n|[;&|`]|\$\(|\b(?:eval|exec|source|sudo|then|do
                  |(?:ba|da|z)?sh(?:[ ]-\w*c)?)[ ])
                 [ ]{0,8}+["']?\$\{?(\w++)(?![ ]?(?:[=,.)]|->|\|[ ]?[A-Z]))
    | \$\{?(\w++)\}?["']?[ ]?\|[ ]?(?:ba|da|z)?sh\b )"""
)
_FUNCTIONS = {"eval": "", "exec": "(?:Sync)?", "system": "", "popen": "", "subprocess": r"\.\w++"}
# Each of these starts with fixed text, which is found quickly in a long argument such as a source file.
_ANY_VARIABLE = pattern(r"\$\{?\w")
_RUN_BY_A_FUNCTION = [
    pattern(rf"{start}(?<!\w{start}){rest}\(\$?(\w++)[,)]") for start, rest in _FUNCTIONS.items()
]
_COPY = pattern(r"""\b(\w++)=["']?\$\{?(\w++)""")


def variables_run_by(texts: Iterable[str]) -> set[str]:
    """Return the names of the variables whose values the texts run as commands, directly or in a copy."""
    suspects = [text for text in texts if "$" in text or "(" in text]
    scripts = filter(_ANY_VARIABLE.search, suspects)
    run = {match[match.lastindex or 0] for text in scripts for match in _RUN_VARIABLE.finditer(text)}
    run.update(name for text in suspects for call in _RUN_BY_A_FUNCTION for name in call.findall(text))
    for text in suspects if run else ():
        run.update(source for copy, source in reversed(_COPY.findall(text)) if copy in run)
    return run


# These programs and options read a password from their standard input.
READER_MARKS = (
    *(b"passwd", b"sudo -", b"| su ", b"kinit", b"cryptsetup", b"secret create", b"secret set"),
    *(b"secret put", b"-stdin", b"-with-token", b"-fd 0", b"in stdin"),
)
_READER = pattern(
    rb"""(?x) (?:\A|(?<!-)sudo[ ](?:-\w++[ ]){0,16}+|bin/) (?:(?:smb)?passwd|kinit|cryptsetup)\b
    | chpasswd | htpasswd[ ]-\w*i
    | (?: \Asu\b | (?<!-)sudo(?:[ ]-\w++(?:[ ](?:\w++|''|""))??){0,16}?[ ](?:-[A-Za-z]*S|--stdin) )
      (?P<shell>.*\b(?:ba|da|z)?sh[ ]*+\Z)?
    | --(?:password|passphrase|token|key|secret)-stdin | --with-token | -fd[ ]0 | in[ ]stdin
    | \bsecret[ ](?:create|set|put)\b"""
)
_ARGUMENT = rb"""(?:"[^"]*+"|'[^']*+'|[^\s|;&)]++)"""
# This ends at the argument of an `echo` that feeds the pipe, alone or in a group with others.
_ECHO = pattern(
    rb"""(?x) \b(?:echo|printf|yes) (?:[ ]-[neE]++)*+
    (?:[ ]["']?%%s(?:\\n)?["']?|[ ]["']?%%s:%%s\S*+[ ]\S++)? [ ]++
    (?=%b (?:(?:[ ]?(?:;|&&)[ ]?(?:echo|sleep)[ ]%b)*+;?[ ]?[)}])? [\s\\]*+\|[\s\\]*+\Z)"""
    % (_ARGUMENT, _ARGUMENT)
)
# Each line of a here-document is one word, or a user and a password that may have spaces.
_HERE = pattern(
    rb"""<<< ?|<<-? ?["']?(\w++).{0,300}+\n((?:(?!\1\b)(?:[\w.-]++:\S.*+|\S++)\n)++)(?P<end>\1\b)?"""
)
_COMMAND_END = pattern(rb"[|;&]|<<")
_CAT = pattern(rb"""\bcat (?=<<-? ?["']?\w++["']? ?\| ?\Z)""")
_ECHOED_LINE = pattern(rb"""(?:\A|\n|\\n)((?:(?!\\n)[^\n])++)""")
_TYPED_LINE = pattern(rb"([^\r\n]++)")


def find_piped(text: bytes, marks: list[int]) -> Iterator[Found]:
    """Find the passwords that `echo`, a here-string or a here-document gives to a program that reads one."""
    already_read = range(0)
    for at in marks:
        if at in already_read:
            continue
        line_start, line_end = line_around(text, at, 300)
        before = max(line_start - 1, *(text.rfind(sign, line_start, at + 2) for sign in b"|;&"))
        start = at + 2 - len(text[before + 1 : at + 2].lstrip())
        command = _COMMAND_END.split(text[start:line_end], 1)[0]
        is_piped_to = text[max(0, start - 400) : start].rstrip(b" \t\r\n\\").endswith(b"|")
        has_input = is_piped_to or text.startswith(b"<<", start + len(command))
        if not has_input or not (reader := _READER.search(command)):
            continue
        cat = _CAT.search(text, line_start, start)
        here = _HERE.match(text, cat.end() if cat else start + len(command))
        if here and here[1]:
            already_read = range(*here.span(2))
        # If the input goes on to a shell, or has more than single words, the first line may be a command.
        is_unsure = reader["shell"] or (here and here[1] and not here["end"])
        rule = names.PASSWORD._replace(is_certain=True).unsure(is_unsure)
        for source in [here] if here else _ECHO.finditer(text, max(0, start - 400), start):
            first, last = source.span(2) if source.lastindex else literal_at(text, source.end())[:2]
            lines = list(_ECHOED_LINE.finditer(text[first:last]))
            for value_start, value_end in _passwords_in(lines, command, rule):
                yield Found(first + value_start, first + value_end, "password")


def find_typed(typed: bytes, command: bytes) -> list[Found]:
    """Find the passwords in a command's input. The model chooses both, so each must look random."""
    if not (readers := b";".join(filter(_READER.search, re.split(rb"[;&|\n]\s*+", command)))):
        return []
    lines = list(_TYPED_LINE.finditer(typed))
    spans = list(_passwords_in(lines, readers, names.PASSWORD.unsure()))
    known = {typed[start:end] for start, end in spans}
    spans += (line.span() for line in lines if line[0] in known)  # A new password is typed twice.
    return [Found(start, end, "password") for start, end in spans]


def _passwords_in(
    lines: list[re.Match[bytes]], command: bytes, rule: names.NameRule
) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each password that this command reads from these lines."""
    has_users = b"chpasswd" in command
    # `sudo` reads one line. The rest is the input of the program that it starts.
    for line in lines if b"passwd" in command.replace(b"/etc/passwd", b"") else lines[:1]:
        rest = line[1].split(b":", 1)[-1] if has_users else line[1]
        start, value = line.end() - len(rest), NEXT_COMMAND.split(rest, 1)[0]
        if names.is_secret(value, rule):
            yield start, start + len(value)
