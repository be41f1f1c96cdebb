"""Secrets in tables, where a column's name stands once: in a header, or in the SQL query of the call.

Each layout has a reader that gives the spans of a row's cells: delimited (CSV, Markdown and drawn tables),
bracketed (Python's rows and SQL's VALUES), aligned, and HTML. `secret_columns` and `_secrets_in` then judge
all layouts alike. Where a layout may be chance, only values that look random are masked.
"""

import re
from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from arcaeon_instrument._internal.masking.labels import Label
from arcaeon_instrument._internal.masking.names import NameRule, RuleFor, is_secret
from arcaeon_instrument._internal.masking.shell import NEXT_COMMAND, literal_at
from arcaeon_instrument._internal.masking.text import Found, line_around, pattern

Span = tuple[int, int]
Columns = dict[int, NameRule]  # The columns that hold secrets, by position.
Reader = Generator[Found, None, int]  # A reader returns how far it has read.

CELL_MARK = b"<td"
_PADDING = b" \"'`*\r"
# A title has a few words, but it is no sentence, as the subject of a ticket is.
_TITLE = pattern(r"(?i)(?!.*\b(?:a|the|my|y?our|forgot|reset|change|lost|wrong) )\w[\w.-]*(?: [\w.-]+){0,2}")
_OWNER = pattern(r"(?i)(?:user|login|e?-?mail|account|host|service|app|id)(?:[ _]?(?:name|id))?|name")


def secret_columns(titles: Sequence[str], rule_for: RuleFor) -> Columns:
    """Judge a row that may be a header. A row that starts with an id is data, whatever else it has."""
    if re.fullmatch(r"[A-Z#]{0,4}-?[0-9]+", next(filter(None, titles), "")):
        return {}
    counts_tests = not {"fail", "failed", "skip", "error"}.isdisjoint(map(str.lower, titles))
    named = ((n, title) for n, title in enumerate(titles) if not (counts_tests and title.lower() == "pass"))
    return {n: rule for n, title in named if (rule := rule_for(title)) and _TITLE.fullmatch(title)}


def first_row_columns(row: Sequence[str], rule_for: RuleFor) -> Columns:
    """Judge the first of a list of rows. Rows of two are mostly names with their values."""
    columns, is_wide = secret_columns(row, rule_for), len(row) > 2
    return {n: columns[n].unsure(not (is_wide or _OWNER.fullmatch(row[0]))) for n in columns if n or is_wide}


def _secrets_in(text: bytes, row: list[Span], columns: Columns, is_sure: object = True) -> Iterator[Found]:
    for n, rule in columns.items():
        start, end = row[n] if -len(row) <= n < len(row) else (0, 0)
        value = NEXT_COMMAND.split(text[start:end].strip(_PADDING), 1)[0].rstrip(_PADDING)
        # Tables in documentation have words under titles such as `Auth` and `API key`.
        is_a_word = rule.kind in ("secret", "token") and value.replace(b" ", b"").isalpha()
        is_a_header = b"=" in value or value.startswith((b"Bearer ", b"Basic "))
        if is_secret(value, rule.unsure(not is_sure or is_a_word or (rule.is_common and not is_a_header))):
            start = text.index(value, start)
            yield Found(start, start + len(value), rule.kind)


_ENDS_A_CELL = pattern(rb"""(?: \w{1,12}+)??["'`*]{0,2}(?:  | ?(?:[,;|\t\r\n\]})]|\xe2\x94))""")
_PLAIN_TITLE = pattern(rb"[\w .()#/\x80-\xff-]{0,60}")
# This is a directive, JSON or an indented list. CSV is not indented.
_SOURCE_LINE = pattern(rb'#[a-z]++[ \t]|\s*+[{\[]"|[ \t][^|\xe2,;]*+[,;][^|\xe2]*+\Z')
_SHELL_LINE = pattern(rb"""[a-z][\w.-]*+(?: [a-z]++)? (?:--?[a-z]|[/~$"']|\.\.?/|\w++://)""")
_MAY_BE_A_COMMAND = pattern(rb"[a-z]++ [a-z]|.*[;&|] [a-z]++ [a-z]|(?!\|).* (?:\|\|?|&&) [a-z]")
_RULER = pattern(
    rb"(?=...)(?:[+|: ]|\xe2\x94[\x82\x83\x86])*+(?:[-=]|\xe2[\x94\x95].)(?:[-=+|: ]|\xe2[\x94\x95].)*+\r?\n"
)
_DRAWN_CELL = pattern(rb"((?:(?!\xe2\x94[\x82\x83\x86])[^\n])*+)(\xe2\x94[\x82\x83\x86])?")
_CSV_CELL = rb'("(?:[^"]|""){0,4096}+"\r?(?![^@\n])|[^@\n]*+)(@?)'
_CELLS = {bar.encode(): _DRAWN_CELL for bar in "┆│┃"} | {b"|": pattern(rb"((?:\\\||[^|\n])*+)(\|?)")}
_CELLS |= {sign: pattern(_CSV_CELL.replace(b"@", sign)) for sign in (b"\t", b";", b",")}
_REPEATED_START = pattern(rb"[ \t]*+([A-Za-z]\w++ [A-Za-z]{2})[^\n]{0,4096}+\n[ \t]*+\1")
_SPACED_CELL, _WORD = pattern(rb"\S++(?: \S++)*+"), pattern(rb"\S++")


def headings(text: bytes, labels: list[Label]) -> list[int]:
    """Return the offsets of the labels that end a cell."""
    return [at for at, end, _ in labels if _ENDS_A_CELL.match(text, end) or text[at - 2 : at] == b"  "]


def find_in_tables(text: bytes, starts: list[int], rule_for: RuleFor) -> Iterator[Found]:
    """Find the secrets under or beside the `headings` at these offsets."""
    read_to = line_end = searched_to = 0
    for at in starts:
        if at < read_to:
            continue
        since, searched_to = max(read_to, searched_to, at - 4096), at
        openings = {text.rfind(sign, since, at) for sign in (b"(", b"('", b"['")} - {-1}
        headers = (_BRACKETED_HEADER.match(text, opening) for opening in sorted(openings, reverse=True))
        if header := next((each for each in headers if each and each.end() > at), None):
            read_to = yield from _in_bracketed(text, header, rule_for)
        elif at >= line_end:
            start, line_end = line_around(text, at)
            line = text[start:line_end]
            if len(line) >= 4096 or _SOURCE_LINE.match(line):
                continue
            if delimiter := _delimiter_of(line):
                read_to = yield from _in_delimited(text, start, delimiter, starts, rule_for)
            else:
                read_to = yield from _in_aligned(text, start, line_end, rule_for)


def _delimiter_of(line: bytes) -> bytes | None:
    """Polars draws its edges with one kind of bar and parts its cells with another, so that one wins."""
    best = "┆".encode() if "┆".encode() in line else max(_CELLS, key=line.count)
    return best if best in line else None


def _delimited_row(text: bytes, at: int, delimiter: bytes) -> tuple[list[Span], int]:
    """Return the cells of a row, and where the next row starts. A line of shell has no cells."""
    cells, is_shell = [], _SHELL_LINE.match(text, at, at + 200)
    while cell := _CELLS[delimiter].match(text, at):
        cells.append(cell.span(1))
        at = cell.end()
        if not cell[2]:
            break
    return [] if is_shell else cells, at + 1


def _is_a_sentence(line: bytes, delimiter: bytes) -> bool:
    return delimiter in (b",", b";") and delimiter + b" " in re.sub(rb'"[^"]*+"', b"", line)


def _in_delimited(text: bytes, start: int, delimiter: bytes, starts: list[int], rule_for: RuleFor) -> Reader:
    cells, end = _delimited_row(text, start, delimiter)
    values = [text[slice(*cell)].strip(_PADDING) for cell in cells]
    if not (columns := secret_columns([value.decode("utf-8-sig", "replace") for value in values], rule_for)):
        return start
    filled = [n for n, value in enumerate(values) if value]
    is_sentence, is_ruled = _is_a_sentence(text[start:end], delimiter), _RULER.match(text, end)
    *_, second_above, above, _ = [b"", b"", *text[max(0, start - 4096) : start].rsplit(b"\n", 3)]
    above = second_above if _RULER.match(above + b"\n") else above
    is_in_a_body = above.count(delimiter) >= len(cells) - 1 and not _is_a_sentence(above, delimiter)
    odd_titles = sum(not _PLAIN_TITLE.fullmatch(value) for value in values)
    is_sure = not (is_sentence or is_in_a_body or odd_titles or not all(values[1:-1]))

    # The row may be a name and its value.
    is_named = len(filled) > 1 and filled[0] in columns
    if is_named and not is_sentence and (is_in_a_body or not (len(filled) > 2 or is_ruled)):
        is_plain = is_in_a_body and len(filled) == 2 and b" " not in values[filled[1]]
        is_pipeline = delimiter == b"|" and values[0] and b"  |" not in text[start:end]
        rule = columns[filled[0]].unsure(is_pipeline or not is_plain)
        if finds := list(_secrets_in(text, cells, {filled[1]: rule})):
            yield from finds
            if is_in_a_body:
                return end
            is_sure = False
    is_code = (len(filled) == 1 and not is_ruled) or (delimiter in (b",", b";") and not values[-1])
    is_code |= _REPEATED_START.match(text, start) is not None
    if is_code or (is_in_a_body and is_named and len(filled) == 2) or 2 * odd_titles > len(filled):
        return start

    # Otherwise it is a header. After a blank line or a note, only a row of the full width carries on.
    at, odd_rows = end, 0
    while at < len(text) and odd_rows <= 3:
        if not odd_rows and (ruler := _RULER.match(text, at)):
            at = end = ruler.end()
            continue
        row, after = _delimited_row(text, at, delimiter)
        is_a_new_header = bisect_left(starts, at) < bisect_left(starts, after) or _RULER.match(text, after)
        if odd_rows and is_a_new_header:
            break
        is_full = len(row) == len(cells)
        if len(row) < 2 or (odd_rows and (not is_full or _is_a_sentence(text[at:after], delimiter))):
            odd_rows += 1
        else:
            is_doubtful = not is_ruled and _MAY_BE_A_COMMAND.match(text, at, after)
            if is_sure or is_full:
                yield from _secrets_in(text, row, columns, is_sure and not is_doubtful)
            end, odd_rows = after, 0
        at = after
    return end


def _in_aligned(text: bytes, start: int, end: int, rule_for: RuleFor) -> Reader:
    """Read a table that only spaces lay out. A word belongs to the title that it stands under."""

    def words_in(finder: re.Pattern[bytes]) -> dict[Span, range]:
        """Return each word of the line, with the places that it takes, in characters."""
        words, done, place = {}, start, 0
        command = NEXT_COMMAND.search(text, start, end)
        for word in finder.finditer(text, start, command.start() if command else end):
            place += word.start() - done
            places = words[word.span()] = range(place, place + len(word[0].decode("utf-8", "replace")))
            done, place = word.end(), places.stop
        return words

    cells = words_in(_SPACED_CELL)
    titles = cells | (words_in(_WORD) if len(cells) > 1 else {})  # One space may part two titles.
    columns = secret_columns([text[a:b].decode("utf-8", "replace") for a, b in titles], rule_for)
    if len(cells) == 2 and 0 in columns and (finds := [*_secrets_in(text, [*cells], {1: columns[0]}, False)]):
        yield from finds  # The line is a name and its value.
        return end
    if re.search(rb"\A\s*+(?:#|//|pass\b)|\w\(|[^\w\s.()#/\x80-\xff-]", text[start:end]):
        return start  # The line is code.
    if _REPEATED_START.match(text, start):
        return start  # The line is one of a series of statements.
    rule_at = {at: columns[n] for n, places in enumerate(titles.values()) if n in columns for at in places}
    while rule_at and end + 1 < len(text):
        start, end = end + 1, line_around(text, end + 1)[1]
        words = words_in(_WORD)
        rules = {n: rule_at[at] for n, places in enumerate(words.values()) for at in places if at in rule_at}
        finds = list(_secrets_in(text, list(words), rules, False))
        is_a_row = b"  " in text[start:end].strip() if len(cells) > 1 else len(words) == 1 and finds
        if (not is_a_row and not _RULER.match(text, start)) or _SHELL_LINE.match(text, start, end):
            return start
        yield from finds
    return end


_BRACKETED_HEADER = pattern(
    rb"""(?ix) \((?P<sql>[\w\s,"`\[\].]{1,4096}+)\)\s*+(?:values?\s*+(?=\()|(?P<copy>from[ ]stdin;\r?\n))
    | [(\[]\s*+(?:'[^'\n]{0,60}+',?\s*+){1,500}+[)\]]"""
)
_ROW_START = pattern(rb"[\s,]*+(?:'\w{1,20}': (?:[\w.']{1,40}+,\s++)?){0,4}(?:[(\[]\s*+(?=[(\[]))?[(\[]")
# A row ends at a shell's operator, and at a word that is followed by more words, as a command is.
_IN_A_ROW = pattern(
    rb"""(?x)\s*+(?: [bNE]?'((?:[^'\\\n]|''|\\.)*+)'(?!\w) | b?"((?:[^"\\\n]|""|\\.)*+)"(?!\w) | ([0-9]++)
    | (?!(?<![\w<=.])[a-z][\w.-]*+[ ][^,)\]=]) (,\s*+\)|[^'"()\[\]{},;&|\s]++|[^;&|]) )"""
)


def _in_bracketed(text: bytes, header: re.Match[bytes], rule_for: RuleFor) -> Reader:
    """Read SQL's INSERT or COPY, or rows as Python prints them."""
    parts = header["sql"].split(b",") if header["sql"] else header[0].split(b"'")[1::2]
    titles = [part.strip(b' \t\r\n"`[]').decode("utf-8", "replace") for part in parts]
    columns, at = (secret_columns if header["sql"] else first_row_columns)(titles, rule_for), header.end()
    if len(set(titles)) == 1 < len(titles):
        return at  # This maps a name to itself, and is no header.
    while columns and at < len(text) and not text.startswith(b"\\.", at):
        if header["copy"]:
            row, at = _delimited_row(text, at, b"\t")
        elif opening := _ROW_START.match(text, at):
            row, at = _bracketed_row(text, opening.end(), len(titles))
        else:
            break
        yield from _secrets_in(text, row, columns if len(row) == len(titles) else {})
    return at


def _bracketed_row(text: bytes, at: int, width: int) -> tuple[list[Span], int]:
    """Return the literal in each cell, and where the row ends. A cut-off row is filled to `width`."""
    cells, depth = [(at, at)], 1
    while depth and (token := _IN_A_ROW.match(text, at)):
        at, sign = token.end(), (token[4] or b"")[-1:]
        if sign in (b"'", b'"'):  # The text was cut off inside this literal.
            cells[-1] = literal_at(text, at)[:2]
            break
        depth += (sign in (b"(", b"[", b"{")) - (sign in (b")", b"]", b"}"))
        if depth == 1 and sign == b",":
            cells.append((at, at))
        elif not sign and (depth == 1 or cells[-1][0] == cells[-1][1]):
            cells[-1] = token.span(token.lastindex or 0)
    return cells + [(at, at)] * (width - len(cells) if depth else 0), at


_IN_A_DUMP = pattern(rb"(?:CREATE TABLE (?:IF NOT EXISTS )?|INSERT INTO )([^\s(]++) ?(?:\(([^;]*+)|VALUES)")


def find_in_dump(text: bytes, rule_for: RuleFor) -> Iterator[Found]:
    """Find the secrets in a database's dump, where CREATE TABLE names the columns of each INSERT."""
    tables: dict[bytes, Columns] = {}
    at = 0
    while statement := _IN_A_DUMP.search(text, at):
        name, at = statement[1].strip(_PADDING), statement.end()
        if statement[0].startswith(b"CREATE"):
            definitions = re.sub(rb"\([^()]*+\)", b"", statement[2] or b"").decode("utf-8", "replace")
            tables[name] = secret_columns(re.findall(r"(?:\A|,)\W*+(\w++)", definitions), rule_for)
        while tables.get(name) and not statement[2] and (opening := _ROW_START.match(text, at)):
            row, at = _bracketed_row(text, opening.end(), 0)
            yield from _secrets_in(text, row, tables[name])


@dataclass
class Query:
    """What a SELECT says of its result. After a `*`, columns are counted from the right, from -1."""

    titles: list[str]
    columns: Columns
    aliases: dict[str, NameRule]

    def fits(self, width: int) -> bool:
        return width >= len(self.titles) if "*" in self.titles else width == len(self.titles)


_SELECT = pattern(r"(?i)\b(?:select(?:\s++(?:distinct|all|top \d++))?|returning)\s")
_SQL_TOKEN = pattern(r"""(?s)--[^\n]*+|/\*.{0,200}?\*/|'[^']*+'|\w++\.|(\w++|[(),;*])""")
_HIDES_ITS_ARGUMENT = frozenset({"count", "length", "len", "is", "like", "exists", "case", "select"})
_RESULT_ROW = pattern(rb"""(?m)(?:^|[\[,:] ?)[(\[{](?=['"0-9-]|None|b'|[A-Za-z.]++\()(?![0-9]++ rows?\))""")


def queries_in(text: str, rule_for: RuleFor) -> Iterator[Query]:
    """Yield the queries that select secrets. An inner one comes first, since it may give them aliases."""
    lowered = text.lower()
    if "select" not in lowered and "returning" not in lowered:  # This is far quicker than the pattern.
        return
    aliases: dict[str, NameRule] = {}
    for select in reversed(list(islice(_SELECT.finditer(text), 16))):
        items, depth = [[""]], 0
        for token in filter(None, _SQL_TOKEN.findall(text, select.end(), select.end() + 8192)):
            depth += (token == "(") - (token == ")")
            if depth < 0 or token == ";" or (depth == 0 and token.lower() in ("from", "union")):
                break
            if token == "," and depth == 0:
                items.append([""])
            elif token not in "(),*" or (token == "*" and depth == 0):
                items[-1].append(token)
        query = Query([item[-1] for item in items], {}, aliases)
        for n, item in enumerate(items):
            rules = [aliases.get(word) or rule_for(word) for word in item]
            rule = next(filter(None, rules), None)
            if rule and _HIDES_ITS_ARGUMENT.isdisjoint(map(str.lower, item)):
                # The model chooses an alias, so `email AS password` does not make a secret of an address.
                rule = rule.unsure(len(item) > 2 and not any(rules[:-1]))
                query.columns[n - len(items) if "*" in query.titles[:n] else n] = rule
                if not rule.is_unsure or ("*" not in query.titles and query.titles.count(item[-1]) == 1):
                    aliases[item[-1]] = rule
        if query.columns:
            yield query


def find_in_result(text: bytes, query: Query) -> Iterator[Found]:
    """Find the secrets in rows that may have no header, as in a result of LangChain's SQL tool."""
    titles, at = {title.lower().encode() for title in query.titles}, 0
    is_bracketed = _RESULT_ROW.search(text)
    is_sure: object
    while at < len(text):
        if not is_bracketed:
            line = text[at : line_around(text, at)[1]]
            delimiter = _delimiter_of(line)
            is_sure = delimiter and not _is_a_sentence(line, delimiter)
            row = [word.span() for word in _SPACED_CELL.finditer(text, at, at + len(line))]
            cells, at = _delimited_row(text, at, delimiter or b"\t")
            row = (cells[1:-1] if line.startswith((b"|", b"\xe2\x94")) else cells) if delimiter else row
        elif is_sure := _RESULT_ROW.search(text, at):
            row, at = _bracketed_row(text, is_sure.end(), len(query.titles))
        else:
            return
        if query.fits(len(row)) and not titles >= {text[a:b].strip(_PADDING).lower() for a, b in row}:
            yield from _secrets_in(text, row, query.columns, is_sure)


# This takes each tag with the text after it.
_BLANK = rb"(?:\s|\\[nrt]|&nbsp;)"
_TAG = pattern(rb"<(/?[a-zA-Z]\w*+|!)([^<>]{0,2000}+)>%b*+((?: *+(?:(?!%b)[^<])++)*+)" % (_BLANK, _BLANK))
_SPAN = pattern(rb"""(row|col)span=\\?["']?([1-9][0-9]?)""")


@dataclass
class _HtmlTable:
    rows: list[dict[int, list[Span]]] = field(default_factory=lambda: [{}])  # A cell is its runs of text.
    with_data: set[int] = field(default_factory=set)  # These rows have more than titles.
    taken_until: dict[int, int] = field(default_factory=dict)  # A cell may reach into later rows and columns.
    cell: list[Span] | None = None
    column: int = 0


def find_in_html(text: bytes, rule_for: RuleFor) -> Iterator[Found]:
    tables = [_HtmlTable()]  # The innermost table is the last.
    for tag in _TAG.finditer(text):
        name, table = tag[1].lower(), tables[-1]
        if name in (b"td", b"th"):
            while table.taken_until.get(table.column, 0) > len(table.rows) and table.column < 200:
                table.column += 1
            table.rows[-1][table.column] = table.cell = []
            table.with_data.update([len(table.rows) - 1] if name == b"td" else [])
            spans = dict(_SPAN.findall(tag[2].lower()))
            for _ in range(int(spans.get(b"col", 1))):
                table.taken_until[table.column] = len(table.rows) + int(spans.get(b"row", 1))
                table.column += 1
        elif name in (b"/td", b"/th"):
            table.cell = None
        elif name == b"tr":
            table.rows.append({})
            table.cell, table.column = None, 0
        elif name == b"table":
            tables.append(_HtmlTable())
        elif name == b"/table" and len(tables) > 1:
            yield from _in_html_table(text, tables.pop(), rule_for)
        if tag[3] and (cell := tables[-1].cell) is not None:
            cell.append(tag.span(3))
    for table in tables:
        yield from _in_html_table(text, table, rule_for)


def _in_html_table(text: bytes, table: _HtmlTable, rule_for: RuleFor) -> Iterator[Found]:
    columns: Columns = {}
    is_first = True
    for number, row in enumerate(table.rows):
        cells, has_data = list(row.values()), number in table.with_data
        titles = [text[slice(*(cell or [(0, 0)])[0])][:100].decode("latin-1").rstrip(":* ") for cell in cells]
        labelled = [(row[n], columns[n]) for n in row if n in columns]
        if (is_first or not has_data) and (titled := secret_columns(titles, rule_for)):
            is_unsure, labelled = has_data and len(row) < 3, []
            columns = {column: titled[n].unsure(is_unsure) for n, column in enumerate(row) if n in titled}
        is_first &= len(row) < 2
        # The row may also be a name and its values. A data frame puts its index before the name.
        first = int(len(row) > 1 and titles[0].isdigit())
        if rule := secret_columns(titles[first : first + 1], rule_for).get(0):
            is_a_pair = len(row) == first + 2 and not re.search(r"\A[A-Z][a-z]++\Z|[ \[]", titles[-1])
            labelled += [(cell, rule.unsure(not is_a_pair)) for cell in cells[first + 1 :]]
        for runs, rule in labelled if has_data else ():  # After a cell's first run comes a button or a note.
            rules = {n: rule.unsure(n or end == len(text)) for n, (_, end) in enumerate(runs)}
            yield from _secrets_in(text, runs, rules)
