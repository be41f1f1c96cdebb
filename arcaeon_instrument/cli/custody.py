"""`key`, `pin`, `rotate` and `retire`: looking after a store."""

from contextlib import closing
from functools import partial

import click

from arcaeon_instrument.audit.hearing import Hearing
from arcaeon_instrument.audit.ledgers import ledgers_of
from arcaeon_instrument.audit.retiring import Retirement
from arcaeon_instrument.audit.succession import opening_of
from arcaeon_instrument.cli.output import (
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
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError
from arcaeon_instrument.ledger.names import LedgerName, checked_namespace, newest_of_each
from arcaeon_instrument.proof.checkpoints import Checkpoint, Origin
from arcaeon_instrument.proof.notary import Notary, newest_record, signer_for
from arcaeon_instrument.proof.witnesses.choosing import witnesses_named
from arcaeon_instrument.proof.witnesses.hosted import HostedWitness
from arcaeon_instrument.proof.witnesses.publishing import publish
from arcaeon_instrument.store.keys import SIGNING_KEY_VARIABLE
from arcaeon_instrument.store.opening import open_store
from arcaeon_instrument.store.protocol import Store


@click.command()
@store_option
@namespace_option
@click.option("--witness", metavar="URL", help="Also require this witness server's cosignature.")
@json_option
def key(store: str | None, namespace: str | None, witness: str | None, as_json: bool) -> None:
    """Print a trust policy, for an auditor or a witness. The keys come from the signing seed."""
    opened = open_store(store)
    names = ledgers_of(opened, namespace)
    never_signed = not any(newest_record(opened, name) for name in opened.ledgers())
    if (seed := opened.signing_seed(create=never_signed)) is None:
        raise InvalidInputError(f"the signing key is not in {opened.location}; set {SIGNING_KEY_VARIABLE}")
    keys = []
    for name in names:
        if origin := Origin.of(opening_of(opened, name)):
            keys.append(str(signer_for(seed, origin).key))
            if (record := newest_record(opened, name)) and record.vkey != keys[-1]:
                warn(f"{name} was last signed with another key: {record.vkey}")
    cosigner = HostedWitness(witness).cosigning_key() if witness else None
    if witness and not cosigner:
        raise InvalidInputError("that server takes only pins, so it has no key for a policy")
    if as_json:
        print_json({"logs": keys, "witness": cosigner and str(cosigner)})
        return
    witness_lines = [f"witness main {cosigner} {witness}", "quorum main"] if cosigner else ["quorum none"]
    for line in (*(f"log {each}" for each in keys), *witness_lines):
        say(line)


@click.command()
@click.option(
    "--witness",
    "named",
    multiple=True,
    required=True,
    envvar="ARCAEON_WITNESS",
    metavar="WHERE",
    help="A server's URL, a .jsonl pin file, or a policy file.",
)
@store_option
@namespace_option
@json_option
def pin(named: tuple[str, ...], store: str | None, namespace: str | None, as_json: bool) -> int:
    """Sign what the store holds now, and publish it once."""
    opened, witnesses, failed = open_store(store), witnesses_named(named), False
    before = ledgers_of(opened, namespace)
    opened.require_original()
    for each in dict.fromkeys(name.namespace for name in before):
        try:
            with closing(opened.writer(each)) as writer:
                signed = Notary(opened, writer).checkpoint().name
            if signed not in before and opening_of(opened, signed).get("reason") != "rotated":
                raise ArcaeonError(f"its ledger is damaged, so {signed} has been started; run `verify`")
        except (ArcaeonError, OSError) as error:
            failed = True
            complain(f"{each}: {error}")
    for name in filter(lambda name: _is_worth_publishing(opened, name), ledgers_of(opened, namespace)):
        for witness in witnesses:
            try:
                rows = publish(opened, name, witness)
            except (ArcaeonError, OSError) as error:
                # An ended generation cannot be put right, so it must not fail every later run.
                said = f"{name} was not published to {witness.label}: {error}"
                if name == opened.newest(name.namespace):
                    failed = True
                    complain(said)
                else:
                    warn(said)
            else:
                result = {"ledger": str(name), "witness": witness.label, "rows": rows}
                said = f"{name}: {witness.label} has seen {counted(rows, 'row')}."
                print_result(result, said, as_json=as_json)
    return FAILED if failed else 0


def _is_worth_publishing(store: Store, name: LedgerName) -> bool:
    """Not one that is gone or was left for its damage, nor an unused one that was started for that."""
    record = newest_record(store, name)
    if record is None or opening_of(store, name.next()).get("reason") not in (None, "rotated"):
        return False
    return (
        opening_of(store, name).get("reason") in (None, "rotated")
        or Checkpoint.in_note(record.checkpoint).size > 2
    )


@click.command()
@click.argument("namespace", required=False)
@click.option("--new-key", is_flag=True, help="The signing seed has been replaced on purpose.")
@click.option(
    "--witness",
    "named",
    multiple=True,
    metavar="WHERE",
    help="After a restore: skip past what it saw.",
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
    hearing = Hearing(
        witnesses_named(named), {str(name): partial(opened.checkpoints, name) for name in names}
    )
    hearing.require_answers()
    seen = list(filter(None, {LedgerName.parse(said.ledger) for said in hearing.statements()}))
    for ended in newest_of_each(names):
        with closing(opened.writer(ended.namespace)) as writer:
            notary = Notary(opened, writer, may_change_key=new_key)
            if (lost := max([ended, *(name for name in seen if name.namespace == ended.namespace)])) > ended:
                opened.skip_past(lost)
                started = notary.checkpoint().name
            else:
                ended = notary.rotate()
                started = ended.next()
        result = {"ended": str(ended), "started": str(started)}
        print_result(result, f"{ended} has ended; new rows go to {started}.", as_json=as_json)


@click.command()
@click.argument("namespace")
@click.option(
    "--through", type=click.IntRange(1), required=True, metavar="N", help="The last generation to remove."
)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@store_option
@json_option
def retire(namespace: str, through: int, dry_run: bool, store: str | None, as_json: bool) -> None:
    """Delete the oldest generations of NAMESPACE with their content, and record that in the ledger."""
    opened = open_store(store)
    retirement = Retirement(opened, LedgerName(checked_namespace(namespace), through))
    opened.require_original()
    if not dry_run:
        retirement.carry_out()
    for name, broken in retirement.generations.items():
        said = f"{name} {'would be' if dry_run else 'is'} retired{'. It was broken' if broken else ''}."
        print_result({"ledger": str(name), "broken": broken, "removed": not dry_run}, said, as_json=as_json)
    if not (retirement.generations or as_json):
        say("Those generations are retired already.")
