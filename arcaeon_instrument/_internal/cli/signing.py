"""The commands that need the signing key, and remove nothing.

`key` prints a trust file, `pin` publishes to witnesses, `rotate` starts a new generation, and `seal` closes
the finished days.
"""

from contextlib import closing
from functools import partial

import click
import msgspec

from arcaeon_instrument._internal.cli.output import (
    FAILED,
    complain,
    counted,
    json_option,
    namespace_option,
    print_json,
    print_result,
    say,
    store_option,
    warn,
)
from arcaeon_instrument._internal.ledger.names import LedgerName, newest_of_each
from arcaeon_instrument._internal.proof import sealing
from arcaeon_instrument._internal.proof.anchors import Anchors
from arcaeon_instrument._internal.proof.day_files import Listed
from arcaeon_instrument._internal.proof.notes import Checkpoint, Origin
from arcaeon_instrument._internal.proof.signing import CheckpointSigner, newest_record, signer_for
from arcaeon_instrument._internal.proof.witnesses import Witness
from arcaeon_instrument._internal.proof.witnesses.clients import HostedWitness
from arcaeon_instrument._internal.proof.witnesses.publishing import publish, witnesses_named
from arcaeon_instrument._internal.reading import (
    follows_damage,
    ledgers_of,
    opening_of,
)
from arcaeon_instrument._internal.store.opening import open_store
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.store.rules import SIGNING_KEY_VARIABLE
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, WitnessError

_MOST_RETIRED_KEYS = 10_000  # Without a limit, one huge generation in a ledger's name would keep `key` busy.


@click.command()
@store_option
@namespace_option
@click.option("--witness", metavar="URL", help="Also require this witness server's cosignature.")
@json_option
def key(store: str | None, namespaces: tuple[str, ...], witness: str | None, as_json: bool) -> None:
    """Print a trust file, for an auditor or a witness. The keys are derived from the signing seed."""
    opened = open_store(store)
    names = ledgers_of(opened, namespaces)
    never_signed = not any(newest_record(opened, name) for name in opened.ledgers())
    seed = opened.signing_seed(create=never_signed)
    if seed is None:
        raise InvalidInputError(f"the signing key is not in {opened.location}; set {SIGNING_KEY_VARIABLE}")
    keys = []
    for origin in _origins_so_far(opened, names):
        keys.append(str(signer_for(seed, origin).key))
        record = newest_record(opened, origin.ledger)
        if record and record.vkey != keys[-1]:
            warn(f"{origin.ledger} was last signed with another key: {record.vkey}")
    cosigner = HostedWitness(witness).cosigning_key() if witness else None
    if witness and not cosigner:
        raise InvalidInputError("that server takes only pins, so it has no key for a trust file")
    if as_json:
        print_json({"logs": keys, "witness": cosigner and str(cosigner)})
        return
    for each in keys:
        say(f"log {each}")
    if cosigner:
        say(f"witness main {cosigner} {witness}")
    say("quorum main" if cosigner else "quorum none")


def _origins_so_far(store: Store, names: list[LedgerName]) -> list[Origin]:
    """Return the origins of these ledgers, and of the retired ones before them, which an archive may have."""
    present = [origin for name in names if (origin := Origin.of(opening_of(store, name)))]
    oldest = {origin.ledger.namespace: origin for origin in reversed(present)}
    retired = [
        Origin(store_id, LedgerName(namespace, earlier))
        for store_id, (namespace, generation) in oldest.values()
        for earlier in range(max(1, generation - _MOST_RETIRED_KEYS), generation)
    ]
    return sorted([*retired, *present], key=lambda origin: origin.ledger)


@click.command()
@click.option(
    "--witness",
    "named",
    multiple=True,
    required=True,
    envvar="ARCAEON_WITNESS",
    metavar="WHERE",
    help="A server's URL, an s3:// URL, a .jsonl pin file, or a trust file.",
)
@click.option(
    "--take-over",
    is_flag=True,
    help="This store replaces, on purpose, the one under which a server or a bucket knows its namespaces.",
)
@store_option
@namespace_option
@json_option
def pin(
    named: tuple[str, ...], take_over: bool, store: str | None, namespaces: tuple[str, ...], as_json: bool
) -> int:
    """Sign what the store holds now, and publish it once."""
    opened = open_store(store)
    witnesses = witnesses_named(named)
    names = ledgers_of(opened, namespaces)
    opened.require_original()
    failed = not _sign_all(opened, names)
    for name in ledgers_of(opened, namespaces):  # Signing may have started a new generation.
        if not _is_worth_publishing(opened, name):
            continue
        for witness in witnesses:
            try:
                rows = publish(opened, name, witness, take_over=take_over)
            except (ArcaeonError, OSError) as error:
                message = f"{name} was not published to {witness.label}: {error}"
                if name == opened.newest(name.namespace):
                    failed = True
                    complain(message)
                else:
                    # An ended generation cannot be repaired, so it must not make every later run fail.
                    warn(message)
            else:
                result = {"ledger": str(name), "witness": witness.label, "rows": rows}
                message = f"{name}: {witness.label} has seen {counted(rows, 'row')}."
                print_result(result, message, as_json=as_json)
    return FAILED if failed else 0


def _sign_all(store: Store, names: list[LedgerName]) -> bool:
    """Sign the namespace of each ledger. Report each failure, and return whether there was none."""
    succeeded = True
    for namespace in dict.fromkeys(name.namespace for name in names):
        try:
            with closing(store.writer(namespace)) as writer:
                signed = CheckpointSigner(store, writer).checkpoint().name
            if signed not in names and follows_damage(store, signed):
                raise ArcaeonError(f"its ledger is damaged, so {signed} has been started; run `verify`")
        except (ArcaeonError, OSError) as error:
            succeeded = False
            complain(f"{namespace}: {error}")
    return succeeded


def _is_worth_publishing(store: Store, name: LedgerName) -> bool:
    """Return False for a ledger that is unsigned or damaged, or that follows damage and is still unused."""
    record = newest_record(store, name)
    if record is None or follows_damage(store, name.next()):
        return False
    # An unused ledger has two rows: `ledger.open` and `key`.
    is_used = Checkpoint.in_note(record.checkpoint).size > 2
    return is_used or not follows_damage(store, name)


@click.command()
@click.argument("namespace", required=False)
@click.option("--new-key", is_flag=True, help="The signing seed has been replaced on purpose.")
@click.option(
    "--witness",
    "named",
    multiple=True,
    metavar="WHERE",
    help="After a restore, start a generation that this witness has never seen.",
)
@store_option
@json_option
def rotate(
    namespace: str | None, new_key: bool, named: tuple[str, ...], store: str | None, as_json: bool
) -> None:
    """End the generation of NAMESPACE, or of every one, and start the next. Agents may be running."""
    opened = open_store(store)
    names = ledgers_of(opened, namespace)
    opened.require_original()
    witnessed = _witnessed_ledgers(opened, names, witnesses_named(named))
    for current in newest_of_each(names):
        ended = max([current, *(name for name in witnessed if name.namespace == current.namespace)])
        with closing(opened.writer(current.namespace)) as writer:
            signer = CheckpointSigner(opened, writer, may_change_key=new_key)
            if ended > current:  # The store is an older copy, and has lost generations.
                opened.skip_past(ended)
                started = signer.checkpoint().name
            else:
                ended = signer.rotate()
                started = ended.next()
        result = {"ended": str(ended), "started": str(started)}
        print_result(result, f"{ended} has ended; new rows go to {started}.", as_json=as_json)


def _witnessed_ledgers(store: Store, names: list[LedgerName], witnesses: list[Witness]) -> set[LedgerName]:
    """Return every ledger that the witnesses have seen. Raises if one of them cannot be asked."""
    checkpoints = {str(name): partial(store.checkpoints, name) for name in names}
    seen = set()
    for witness in witnesses:
        try:
            seen |= {statement.ledger for statement in witness.statements(checkpoints)}
        except OSError as error:
            raise WitnessError(f"the witness {witness.label} could not be asked: {error}") from None
    return set(filter(None, map(LedgerName.parse, seen)))


@click.command()
@click.option(
    "--calendar",
    "calendars",
    multiple=True,
    envvar="ARCAEON_CALENDARS",
    metavar="URL",
    help="An OpenTimestamps calendar.",
)
@click.option("--tsa", envvar="ARCAEON_TSA", metavar="URL", help="An RFC 3161 timestamp authority.")
@click.option(
    "--abandon", multiple=True, metavar="RUN", help="Write off an open run whose owner may be alive."
)
@store_option
@json_option
def seal(
    calendars: tuple[str, ...], tsa: str | None, abandon: tuple[str, ...], store: str | None, as_json: bool
) -> int:
    """Seal every finished UTC day, write off killed runs, and stamp or upgrade anchors."""
    opened, anchors = open_store(store), Anchors(calendars, tsa)
    ledgers_of(opened)  # This refuses a store that has no ledger.
    sealed = sealing.seal(opened, abandon)
    index, failures = anchors.bring_up_to_date(opened)
    if as_json:
        print_json(
            {
                "sealed": [day.date for day in sealed.days],
                "written_off": sealed.written_off,
                "open_runs": [each.run for each in sealed.still_open],
                "days": msgspec.to_builtins(list(index.values())),
            }
        )
    else:
        for run_id, status in sealed.written_off.items():
            say(f"The run {run_id} is recorded as {status}.")
        for each in sealed.still_open:
            say(f"The run {each.run} of {each.agent} is still open.")
        if index and not sealed.days:
            say("No new day is due.")
        for date in [day.date for day in sealed.days] or list(index)[-1:]:
            say(_described(index[date]))
        if not index:
            say("No day has finished since the store was made.")
    for failure in failures:
        complain(failure)
    return FAILED if failures else 0


def _described(day: Listed) -> str:
    text = f"{day.date} is sealed, with {counted(day.n_runs, 'run')}"
    text += f" ({day.late_runs:,} late)." if day.late_runs else "."
    for name, anchor in (("OpenTimestamps", day.ots), ("RFC 3161", day.tsr)):
        if anchor:
            text += f" {name}: {anchor.status}{', late' if anchor.late else ''}."
    return text if day.ots or day.tsr else f"{text} No anchor was asked for."
