"""Secrets in HTML tables: under a header, or after their name in a row."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from arcaeon_instrument.masking.columns import RuleFor, secret_columns
from arcaeon_instrument.masking.grids import Span
from arcaeon_instrument.masking.names import NameRule
from arcaeon_instrument.masking.tables import Columns, secret_in, unsure
from arcaeon_instrument.masking.text import Found

CELL_MARK = b"<td"

# Each tag, with the text after it. JSON around the page may have escaped its line ends.
_BLANK = rb"(?:\s|\\[nrt]|&nbsp;)"
_TAG = re.compile(
    rb"<(/?[a-z]\w*+|!)([^<>]{0,2000}+)>%b*+((?:%b*+(?:(?!%b)[^<])++)*+)" % (_BLANK, _BLANK, _BLANK)
)
_SPAN = re.compile(rb"""(row|col)span=\\?["']?([0-9]{1,6})""")
_LABEL = re.compile(rb"\A[A-Z][a-z]++\Z|[ \[]")  # as forms and manuals have beside such a name
_LONGEST_TITLE, _WIDEST_SPAN = 100, 50

Cell = list[Span]  # its runs of text, between which are tags such as <b>


@dataclass
class _Table:
    columns: Columns = field(default_factory=dict)
    row: dict[int, Cell] = field(default_factory=dict)  # by column
    cell: Cell | None = None
    is_all_titles: bool = True
    has_a_body: bool = False
    rows: int = 0
    column: int = 0
    taken_until: dict[int, int] = field(default_factory=dict)  # the columns that an earlier row reaches into

    def start_cell(self, attributes: bytes, *, is_a_title: bool) -> None:
        while self.taken_until.get(self.column, 0) > self.rows:
            self.column += 1
        self.row[self.column] = self.cell = []
        self.is_all_titles &= is_a_title
        spans = {name: max(1, int(number)) for name, number in _SPAN.findall(attributes)}
        after = self.column + min(spans.get(b"col", 1), _WIDEST_SPAN)
        for column in range(self.column, min(after, _WIDEST_SPAN)) if b"row" in spans else ():
            self.taken_until[column] = self.rows + spans[b"row"]
        self.column = after

    def end_row(self, text: bytes, rule_for: RuleFor) -> Iterator[Found]:
        row, is_all_titles = self.row, self.is_all_titles
        self.row, self.cell, self.column, self.is_all_titles = {}, None, 0, True
        self.rows += bool(row)
        cells, is_first = list(row.values()), not self.has_a_body
        self.has_a_body |= len(cells) > 1
        if is_first or is_all_titles:
            titled = secret_columns([_title(text, cell) for cell in cells], rule_for)
            if titled:
                is_sure = is_all_titles or len(cells) > 2
                at = list(row)
                self.columns = {at[n]: rule if is_sure else unsure(rule) for n, rule in titled.items()}
        if is_all_titles:
            return
        if not (is_first and titled):
            for column in filter(self.columns.__contains__, row):
                yield from _secrets_in(text, row[column], self.columns[column])
        # A data frame puts its index before the name, and on its side has a value for each record.
        named = cells[1:] if cells and _title(text, cells[0]).isdigit() else cells
        if named and (rule := secret_columns([_title(text, named[0])], rule_for).get(0)):
            is_a_pair = len(named) == 2 and named[1] and not _LABEL.search(text[slice(*named[1][0])])
            for cell in named[1:]:
                yield from _secrets_in(text, cell, rule if is_a_pair else unsure(rule))


def find_html_cells(text: bytes, lowered: bytes, rule_for: RuleFor) -> Iterator[Found]:
    tables = [_Table()]  # the innermost is last
    for tag in _TAG.finditer(lowered):
        name, table = tag[1], tables[-1]
        if name in (b"td", b"th"):
            table.start_cell(tag[2], is_a_title=name == b"th")
        elif name in (b"/td", b"/th"):
            table.cell = None
        elif name == b"table":
            tables.append(_Table())
        elif name in (b"tr", b"/tr", b"/table"):
            yield from table.end_row(text, rule_for)
            if name == b"/table":
                tables = tables if len(tables) > 1 else [_Table(), table]
                tables.pop()
        if tag[3] and (cell := tables[-1].cell) is not None:
            cell.append(tag.span(3))
    for table in tables:
        yield from table.end_row(text, rule_for)


def _title(text: bytes, cell: Cell) -> str:
    start, end = cell[0] if cell else (0, 0)
    return html.unescape(text[start : min(end, start + _LONGEST_TITLE)].decode(errors="replace")).rstrip(
        ":* "
    )


def _secrets_in(text: bytes, cell: Cell, rule: NameRule) -> Iterator[Found]:
    """What follows the first run is mostly a button or a note."""
    return filter(None, (secret_in(text, run, unsure(rule) if n else rule) for n, run in enumerate(cell)))
