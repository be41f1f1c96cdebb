"""`key`, `pin`, `rotate` and `retire`: looking after a store."""

from contextlib import closing

import click

from arcaeon_instrument.audit import retiring
from arcaeon_instrument.audit.succession import opening_of
from arcaeon_instrument.audit.verifier import ledgers_of
from arcaeon_instrument.cli.output import (
    FAILED,
    complain,
    counted,
    json_option,
    print_json,
    say,
    store_option,
)
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError
from arcaeon_instrument.ledger.names import LedgerName, checked_namespace
from arcaeon_instrument.proof.checkpoints import Origin
from arcaeon_instrument.proof.notary import Notary, newest_record, signer_for
from arcaeon_instrument.proof.witnesses.choosing import witnesses_named
from arcaeon_instrument.proof.witnesses.hosted import HostedWitness
from arcaeon_instrument.proof.witnesses.publishing import publish
from arcaeon_instrument.store.folder import open_store
from arcaeon_instrument.store.keys import SIGNING_KEY_VARIABLE
from arcaeon_instrument.store.protocol import Store

_namespace_option = click.option("--namespace", help="Only this namespace.")


@click.command()
@store_option
@_namespace_option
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
                click.echo(f"Warning: {name} was last signed with another key: {record.vkey!a}", err=True)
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
@_namespace_option
@json_option
def pin(named: tuple[str, ...], store: str | None, namespace: str | None, as_json: bool) -> int:
    """Sign what the store holds now, and publish it once."""
    opened, witnesses, failed = open_store(store), witnesses_named(named), False
    before = ledgers_of(opened, namespace)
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
                failed = True
                complain(f"{name} was not published to {witness.label}: {error}")
            else:
                result = {"ledger": str(name), "witness": witness.label, "rows": rows}
                print_json(result) if as_json else say(
                    f"{name}: {witness.label} has seen {counted(rows, 'row')}."
                )
    return FAILED if failed else 0


def _is_worth_publishing(store: Store, name: LedgerName) -> bool:
    """Not one that is gone, or was left for its damage."""
    return bool(newest_record(store, name)) and opening_of(store, name.next()).get("reason") in (
        None,
        "rotated",
    )


@click.command()
@click.argument("namespace", required=False)
@store_option
@json_option
def rotate(namespace: str | None, store: str | None, as_json: bool) -> None:
    """End the generation of NAMESPACE, or of every one, and start the next. Agents may be running."""
    opened = open_store(store)
    for each in dict.fromkeys(name.namespace for name in ledgers_of(opened, namespace)):
        with closing(opened.writer(each)) as writer:
            ended = Notary(opened, writer).rotate()
        result = {"ended": str(ended), "started": str(ended.next())}
        print_json(result) if as_json else say(f"{ended} has ended; new rows go to {ended.next()}.")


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
    last = LedgerName(checked_namespace(namespace), through)
    generations = retiring.retirable(opened, last)
    if not dry_run:
        retiring.retire(opened, last, generations)
    for name, broken in generations.items():
        said = f"{name} {'would be' if dry_run else 'is'} retired{'. It was broken' if broken else ''}."
        print_json({"ledger": str(name), "broken": broken, "removed": not dry_run}) if as_json else say(said)
    if not (generations or as_json):
        say("Those generations are retired already.")
