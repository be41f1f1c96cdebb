"""Finding calls and runs. An index says where to look; all that is given comes from rows and envelopes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Literal

import msgspec

from arcaeon_instrument.audit.envelopes import Envelope, Envelopes, envelopes_of, parsed, read_envelope
from arcaeon_instrument.audit.erasure import pseudonym_in
from arcaeon_instrument.audit.filters import Filter
from arcaeon_instrument.audit.ledgers import recovered_ledgers
from arcaeon_instrument.audit.records import Part, RecordedCall, RecordedRun, call_in, decision_in, run_in
from arcaeon_instrument.audit.report import MISSING
from arcaeon_instrument.errors import DamagedLedgerError, InvalidInputError
from arcaeon_instrument.ledger.canonical import Row
from arcaeon_instrument.ledger.lines import row_in
from arcaeon_instrument.ledger.names import LedgerName
from arcaeon_instrument.proof.checkpoints import Checkpoint
from arcaeon_instrument.proof.ledger_tree import with_tree
from arcaeon_instrument.proof.notary import newest_record
from arcaeon_instrument.proof.notes import BadNote
from arcaeon_instrument.store import queries
from arcaeon_instrument.store.protocol import Index, Store

_MOST_BREAKS = 100
_CALL_OPS = ("tool.start", "tool.end")

Key = tuple[str, ...]  # a namespace and an id

_decode = msgspec.json.Decoder(dict).decode


@contextmanager
def searching(store: Store, namespace: str | None = None) -> Iterator["Search"]:
    names = recovered_ledgers(store, namespace)
    with store.index(names) as index:
        yield Search(store, index, names)


class Search:
    """Afterwards `breaks` names whatever did not verify on the way."""

    def __init__(self, store: Store, index: Index, names: list[LedgerName]) -> None:
        self._store, self._index, self.names = store, index, names
        self.breaks: list[str] = []
        self.missing_content = 0
        retired = {
            (part.name.namespace, generation)
            for part in self.rows_with_op("retired")
            if type(generation := part.row.get("generation")) is int
        }
        broken = index.breaks()
        for closing in self.rows_with_op("ledger.close"):
            with store.snapshot(closing.name) as snapshot:
                if _row(next(filter(None, snapshot.lines_backward()))) != closing.row:
                    broken.setdefault(closing.name, f"line {closing.line + 1} was added after it had ended")
        for name in names:
            try:
                if fault := broken.get(name) or self._against_checkpoint(name):
                    self._break(f"{name}: {fault}")
            except FileNotFoundError:
                if not any(space == name.namespace and last >= name.generation for space, last in retired):
                    self._break(f"{name}: {MISSING}")

    def calls(self, wanted: Filter) -> Iterator[RecordedCall]:
        return (call for call, _ in self.calls_with_parts(wanted))

    def calls_with_parts(
        self, wanted: Filter, among: Collection[Key] | None = None
    ) -> Iterator[tuple[RecordedCall, list[Part]]]:
        """Oldest first. A resumed call carries the decision on its pause, but not that one's parts."""
        alias = None if wanted.subject is None else pseudonym_in(self._store, wanted.subject)
        wanted = replace(wanted, run=self.whole_id(wanted.run)) if wanted.run else wanted
        pages = (
            [list(among)]
            if among is not None
            else self._index.select(queries.calls_matching(wanted.query(alias)))
        )
        for page in pages:
            by_key = self._parts_of(page)
            calls = [
                (call_in(parts), parts)
                for parts in (by_key.get(key, []) for key in page)
                if any(
                    part.row.get("op") in _CALL_OPS and alias in (None, part.row.get("subject"))
                    for part in parts
                )
            ]
            pauses = self._parts_of([(c["namespace"], str(c["resumes"])) for c, _ in calls if c["resumes"]])
            for call, parts in calls:
                if call["resumes"] and (pause := pauses.get((call["namespace"], str(call["resumes"])))):
                    call["decision"] = call["decision"] or decision_in(pause)
                if wanted.matches(call):
                    yield call, parts

    def runs(self, wanted: Filter) -> Iterator[RecordedRun]:
        return (run for run, _ in self.runs_with_parts(wanted))

    def runs_with_parts(
        self, wanted: Filter, ids: Collection[str] | None = None
    ) -> Iterator[tuple[RecordedRun, list[Part]]]:
        """Time, status and namespace are the run's own. The other filters ask for a call in it."""
        wanted = replace(wanted, run=self.whole_id(wanted.run)) if wanted.run else wanted
        of_calls = replace(wanted, namespace=None, run=None, status=None, since=None, until=None)
        if ids is None and of_calls != Filter():
            ids = {str(call["run"]) for call in self.calls(replace(of_calls, since=wanted.since))}
        if ids is None:
            pages: Iterable[list[list[Part]]] = (
                [by_key[key] for key in page if key in by_key]
                for page in self._index.select(queries.runs_matching(wanted.query(None)))
                if (by_key := self._parts_of(page))
            )
        else:
            pages = [sorted(self._grouped("id", ids).values(), key=lambda parts: str(parts[0].row.get("at")))]
        for parts in (parts for page in pages for parts in page):
            if parts[0].row.get("op") in ("run.start", "run.end"):
                run = run_in(parts)
                is_wanted = wanted.status in (None, run["status"]) and wanted.run in (None, run["run"])
                if is_wanted and (run["started"] is None or wanted.covers(run["started"])):
                    yield run, parts

    def rows_with_op(self, *ops: str) -> list[Part]:
        return [part for parts in self._grouped("op", ops).values() for part in parts]

    def whole_id(self, start: str) -> str:
        """Of a call or a run."""
        if not re.fullmatch("[0-9a-f]{6,32}", start := start.strip().lower()):
            raise InvalidInputError("an id is 6 to 32 hex digits, as `log --json` and `runs` show it")
        found = [each[0] for page in self._index.select(queries.ids_starting(start)) for each in page]
        if len(found) > 1:
            raise InvalidInputError(f"several ids start with {start}: {', '.join(sorted(found))}")
        if not found:
            raise InvalidInputError(f"no call or run has the id {start}")
        return found[0]

    def _parts_of(self, keys: list[Key]) -> dict[Key, list[Part]]:
        return self._grouped("id", {key[1] for key in keys}) if keys else {}

    def _grouped(self, column: Literal["id", "op"], values: Collection[str]) -> dict[Key, list[Part]]:
        groups: dict[Key, list[Part]] = defaultdict(list)
        values = [queries.storable(each) for each in values if each]  # a damaged row may have no id
        rows = sorted(self._index.rows(column, values), key=lambda found: found[:2])
        for namespace, some in groupby(rows, lambda found: found.name.namespace):
            with envelopes_of(self._store, namespace) as envelopes:
                for name, line, text, is_sound in some:
                    if is_sound and (row := _row(text)):
                        part = self._part(row, name, line, text, envelopes)
                        groups[namespace, str(row.get("call") or row.get("run"))].append(part)
                    else:
                        self._break(f"{name}: line {line} has been altered, and is not shown")
        return groups

    def _part(self, row: Row, name: LedgerName, line: int, text: bytes, envelopes: Envelopes | None) -> Part:
        state, content = read_envelope(envelopes, row)
        if (envelope := parsed(content)) is None or state == "altered":
            state, envelope = "altered", Envelope()
            self._break(f"{name}: the content of line {line} has been altered, and is not shown")
        self.missing_content += state == "missing"
        return Part(row, name, line, state, envelope, content, text)

    def _against_checkpoint(self, name: LedgerName) -> str | None:
        """What is wrong, if anything. Who signed the checkpoint is for `verify` to say."""
        try:
            if record := newest_record(self._store, name):
                with_tree(self._store, name, Checkpoint.in_note(record.checkpoint), lambda _: None)
                return None
        except DamagedLedgerError:
            return "it has been cut or rewritten, and no longer matches its checkpoint"
        except BadNote as error:
            return f"unreadable: {error}"
        with self._store.snapshot(name) as snapshot:
            return None if snapshot.size else "it is empty"

    def _break(self, what: str) -> None:
        if len(self.breaks) < _MOST_BREAKS and what not in self.breaks:
            self.breaks.append(what)


def call_and_its_pauses(store: Store, start: str, namespace: str | None) -> list[str]:
    """Their ids. A whole id need not have a row: a crash may have kept only its content."""
    with searching(store, namespace) as search:
        ids = [start if re.fullmatch("[0-9a-f]{32}", start) else search.whole_id(start)]
        for each in ids:
            found = search.calls_with_parts(Filter(), list({(name.namespace, each) for name in search.names}))
            ids += {call["resumes"] for call, _ in found if call["resumes"]} - {*ids}
        return ids


def _row(line: bytes) -> Row | None:
    try:
        return _decode(line)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return row_in(line)
