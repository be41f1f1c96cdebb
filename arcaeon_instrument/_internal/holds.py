"""Legal holds and the least period of retention: what they are now, and which removals went against them.

Both are rows in a namespace's ledger, so they are signed and witnessed like any other. `erase` and `retire`
ask this module what they have to leave, and `verify` asks it whether they did.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from itertools import chain, islice
from typing import NamedTuple

from arcaeon_instrument._internal.ledger import clock
from arcaeon_instrument._internal.ledger.canonical import Row
from arcaeon_instrument._internal.ledger.encryption import ClearHeader, clear_header, decrypt
from arcaeon_instrument._internal.ledger.entries import (
    envelope_header,
    erased_by,
    place_of_envelope,
    pseudonym,
    pseudonyms_of,
)
from arcaeon_instrument._internal.ledger.lines import row_in, split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName
from arcaeon_instrument._internal.store.keyring import CONTENT_KEY_VARIABLE, Ciphers
from arcaeon_instrument._internal.store.protocol import Store, StoredLine, StoreReader
from arcaeon_instrument._internal.store.queries import rows_with
from arcaeon_instrument._internal.store.rules import SUBJECT_KEY_VARIABLE
from arcaeon_instrument.errors import InvalidInputError

OPS_THAT_KEEP = ("hold", "hold.release", "retention")
_BOOKKEEPING_OPS = ("ledger.open", "ledger.close", "key", "sealed", "retention")
_LONGEST_PERIOD_DAYS = 365_000


class Hold(NamedTuple):
    """A hold in force. It is on one subject's calls or, without a pseudonym, on its whole namespace."""

    id: str
    namespace: str
    placed_in: str  # This namespace has the row. A hold on every namespace also applies in later ones.
    pseudonym: str | None
    row: Row

    def __str__(self) -> str:
        return (
            f"the legal hold {self.id}, which {self.row.get('by')} placed on {str(self.row.get('ts'))[:10]}"
        )


class Held(NamedTuple):
    """What some holds on subjects cover."""

    calls: set[str]
    envelopes: set[str]  # This has the digest and the day of each envelope, as `erased` rows name them.
    ledgers: set[LedgerName]


class Rules:
    """The holds and the period of one namespace, as of the last row that it has been shown."""

    def __init__(self) -> None:
        self.holds: dict[str, Hold] = {}
        self.releases: dict[str, Row] = {}
        self.retention: Row = {}  # This is the newest `retention` row.
        self.store_wide: Row = {}  # This is the newest one for the whole store, which later namespaces take.

    def take(self, name: LedgerName, row: Row) -> None:
        op, hold = row.get("op"), str(row.get("hold"))
        if op == "hold":
            whom = next(iter(pseudonyms_of(row)), None)
            self.holds[hold] = Hold(hold, name.namespace, name.namespace, whom, row)
        elif op == "hold.release":
            self.holds.pop(hold, None)
            self.releases[hold] = row
        elif op == "retention":
            self.retention = row
            if row.get("every_namespace"):
                self.store_wide = row

    @property
    def hold_on_everything(self) -> Hold | None:
        return next((hold for hold in self.holds.values() if hold.pseudonym is None), None)

    @property
    def by_pseudonym(self) -> dict[str, Hold]:
        return {hold.pseudonym: hold for hold in self.holds.values() if hold.pseudonym}

    @property
    def days(self) -> int:
        return _days_in(self.retention)

    def restated_period(self) -> list[Row]:
        """Returns rows that say the store's period and the namespace's own again, as far as they are set."""
        fields = ("op", "days", "every_namespace", "by")
        rows = [self.retention] if self.retention is self.store_wide else [self.store_wide, self.retention]
        return [{name: row.get(name) for name in fields} for row in rows if row]


def _days_in(retention: Row) -> int:
    days = retention.get("days")
    return min(days, _LONGEST_PERIOD_DAYS) if type(days) is int and days > 0 else 0


class OwnRules:
    """The rules that each namespace has in its own ledgers. They are read when first needed, and kept."""

    def __init__(self, store: StoreReader) -> None:
        self._store = store
        self._ledgers: dict[str, list[LedgerName]] = {}
        for name in sorted(store.ledgers()):
            self._ledgers.setdefault(name.namespace, []).append(name)
        self._rules: dict[str, Rules] = {}

    def of(self, namespace: str) -> Rules:
        if namespace not in self._rules:
            self._rules[namespace] = rules = Rules()
            for name in self._ledgers.get(namespace, ()):
                for row in rows_that_keep(self._store, name):
                    rules.take(name, row)
        return self._rules[namespace]

    def held(
        self,
        namespace: str,
        pseudonyms: Collection[str],
        calls: Collection[str] = (),
        before: tuple[LedgerName, int] | None = None,
    ) -> Held:
        """Returns what the holds on these subjects cover. It includes the rows of the holds themselves.

        `calls` are known to be theirs, even if the rows do not say so. With `before`, which is a ledger and
        a line, a call counts only if an earlier row names one of the subjects.
        """
        held = Held(set(), set(), set())
        names = self._ledgers.get(namespace, [])
        unnamed_at_the_start = set()
        for name in names if pseudonyms else ():
            if before and name > before[0]:
                break
            end = _start_of_line(self._store, *before) if before and name == before[0] else None
            for row in (row for each in pseudonyms for row in marked_rows(self._store, name, each, end)):
                op, call = row.get("op"), str(row.get("call"))
                if op in ("tool.start", "tool.end", "tool.context", "decision"):
                    if op != "tool.start" and call not in held.calls:
                        unnamed_at_the_start.add(call)
                    held.calls.add(call)
                    _add_row(held, name, row)
                elif op == "hold" and str(row.get("hold")) in self.of(namespace).holds:
                    _add_row(held, name, row)
        unnamed_at_the_start.update(call for call in calls if call not in held.calls)
        held.calls.update(calls)
        for name in names if unnamed_at_the_start else ():
            for row in marked_rows(self._store, name, '"call": "'):
                if str(row.get("call")) in unnamed_at_the_start:
                    _add_row(held, name, row)
        return held


class StoreRules(OwnRules):
    """The rules of a store's namespaces, with those for the whole store that were set before one began."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._index = store.index
        self._of_store: Rules | None = None

    def of(self, namespace: str) -> Rules:
        rules = super().of(namespace)
        for hold in self._for_whole_store().holds.values():
            if hold.id not in rules.releases:
                rules.holds.setdefault(hold.id, hold._replace(namespace=namespace))
        return rules

    def days_to_keep(self, namespace: str) -> int:
        """Returns the least period. One that was set for the whole store also holds in newer namespaces."""
        rules = self.of(namespace)
        return rules.days if rules.retention else self._for_whole_store().days

    def rows_to_restate(self, namespace: str) -> list[Row]:
        """Returns what a namespace has to say again before its older rows go.

        That is its period, and its release of each hold that it would otherwise get from another namespace.
        """
        rules = self.of(namespace)
        released = sorted(rules.releases.keys() & self._for_whole_store().holds.keys())
        releases = (
            {name: rules.releases[each].get(name) for name in ("op", "hold", "by")} for each in released
        )
        return [*rules.restated_period(), *releases]

    def _for_whole_store(self) -> Rules:
        """Returns the holds on every namespace, and the longest period that was set for the whole store.

        The index finds them, so that work in one namespace does not reread the ledgers of all the others.
        """
        if self._of_store is None:
            found = defaultdict(Rules, self._rules)
            if unread := [name for each in self._ledgers.keys() - found for name in self._ledgers[each]]:
                with self._index(unread) as index:
                    for each in sorted(index.rows("op", OPS_THAT_KEEP)):
                        found[each.name.namespace].take(each.name, row_in(each.text) or {})
            self._of_store = whole = Rules()
            holds = (hold for _, rules in sorted(found.items()) for hold in rules.holds.values())
            whole.holds = {hold.id: hold for hold in holds if hold.row.get("every_namespace")}
            whole.retention = max((rules.store_wide for rules in found.values()), key=_days_in)
        return self._of_store


def held_by_subject(store: Store, rules: StoreRules, namespace: str) -> dict[str, Held]:
    """Returns what a removal has to leave, for the pseudonym of each subject on hold.

    The content is read too, because a writer without the subject key names its subjects only there.
    """
    holds = rules.of(namespace).by_pseudonym
    calls: dict[str, set[str]] = defaultdict(set)
    ciphers, subject_key = Ciphers(store, namespace), store.subject_key() if holds else None
    for stored in store.stored_lines(namespace) if holds else ():
        header = clear_header(stored.line) or envelope_header(stored.line)
        if header is None or header.call is None:
            continue
        names = subjects_inside(stored, ciphers) if header.subjects is None else header.subjects
        if names and (header.subjects is None or not isinstance(header, ClearHeader)):
            if subject_key is None:
                raise InvalidInputError(
                    f"{namespace} has a legal hold, and finding its calls needs {SUBJECT_KEY_VARIABLE}"
                )
            names = [*names, *(pseudonym(subject_key, each) for each in names)]
        for alias in filter(holds.__contains__, names):
            calls[alias].add(header.call)
    return {alias: rules.held(namespace, [alias], calls[alias]) for alias in holds}


def subjects_inside(stored: StoredLine, ciphers: Ciphers) -> list[str]:
    """Returns the subjects of an envelope whose writer had no subject key, and so could name no pseudonym."""
    cipher = ciphers.for_line(stored.line, stored.day)
    if cipher == "encrypted":
        raise InvalidInputError(
            f"some calls of {stored.day} were recorded without {SUBJECT_KEY_VARIABLE}, so only their content "
            f"says whose they are; set {CONTENT_KEY_VARIABLE}, and try again"
        )
    header = None if cipher == "gone" else envelope_header(decrypt(stored.line, cipher) or b"")
    return header.subjects if header else []


def _add_row(held: Held, name: LedgerName, row: Row) -> None:
    held.ledgers.add(name)
    if place := place_of_envelope(row):
        held.envelopes.update((place.digest, place.day))


def _start_of_line(store: StoreReader, name: LedgerName, line: int) -> int:
    with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
        lines = chain.from_iterable(split_lines(snapshot.chunks(0, snapshot.size)))
        return sum(len(each) + 1 for each in islice(lines, line - 1))
    return 0


def marked_rows(store: StoreReader, name: LedgerName, mark: str, end: int | None = None) -> Iterator[Row]:
    """Yields the rows of a ledger whose text has `mark`. A ledger that is gone has none."""
    with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
        yield from rows_with(mark.encode(), snapshot, 0, end)


def rows_that_keep(store: StoreReader, name: LedgerName) -> Iterator[Row]:
    """Yields a ledger's holds, releases and periods, unchecked. A hold in a damaged ledger still counts."""
    rows = marked_rows(store, name, '"by": ')
    return (row for row in rows if row.get("op") in OPS_THAT_KEEP)


def first_day_to_keep(today: str, days: int) -> str:
    return (date.fromisoformat(today) - timedelta(days=days)).isoformat()


def refuse_to_retire(store: Store, last: LedgerName) -> None:
    """Raises if a hold or the period forbids removing this generation and those before it."""
    rules, namespace = StoreRules(store), last.namespace
    if hold := rules.of(namespace).hold_on_everything:
        raise InvalidInputError(f"nothing was retired, because {namespace} is under {hold}")
    for alias, held in held_by_subject(store, rules, namespace).items():
        if held.ledgers and (first := min(held.ledgers)) <= last:
            hold = rules.of(namespace).by_pseudonym[alias]
            raise InvalidInputError(f"nothing was retired, because {first} has records under {hold}")
    days = rules.days_to_keep(namespace)
    first_day = first_day_to_keep(clock.now()[:10], days)
    for name in store.ledgers() if days else ():
        if (
            name.namespace == namespace
            and name <= last
            and (day := _last_active_day(store, name)) >= first_day
        ):
            raise InvalidInputError(
                f"nothing was retired, because {name} has records of {day}, which are kept for {days:,} days"
            )


def _last_active_day(store: StoreReader, name: LedgerName) -> str:
    with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
        for row in filter(None, map(row_in, snapshot.lines_backward())):
            if row.get("op") not in _BOOKKEEPING_OPS:
                return str(row.get("ts"))[:10]
    return ""


def breaches(
    store: StoreReader, rows: Iterable[tuple[LedgerName, int, Row]]
) -> Iterator[tuple[LedgerName, str]]:
    """Yields each removal that went against a hold or the period, with the ledger that records it.

    `rows` has a namespace's holds, releases, periods, erasures and retirements in order, each with its line.
    """
    rules, everything = Rules(), OwnRules(store)
    held: dict[str, Held] = {}
    for name, line, row in rows:
        rules.take(name, row)
        if row.get("op") not in ("erased", "retired"):
            continue
        what = f"line {line}: {'an erasure' if row['op'] == 'erased' else 'a retirement'} by {row.get('by')}"
        erased = erased_by(row)
        for hold in rules.holds.values():
            if whom := hold.pseudonym:
                if whom not in held:
                    held[whom] = everything.held(name.namespace, [whom])
                if held[whom].envelopes.isdisjoint(erased):
                    continue
                # A call that got its subject only after the removal was not known to be on hold.
                if everything.held(name.namespace, [whom], before=(name, line)).envelopes.isdisjoint(erased):
                    continue
            yield name, f"{what} broke {hold}"
        if rules.days and erased and type(row.get("days")) is list:
            with suppress(ValueError, OverflowError):
                if max(map(str, row["days"]), default="") >= first_day_to_keep(row["ts"][:10], rules.days):
                    yield name, f"{what} removed days that had to be kept for {rules.days:,} days"
