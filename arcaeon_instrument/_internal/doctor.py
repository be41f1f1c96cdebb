"""The checks of `doctor`, which say whether this set-up records calls, and against whom it protects them.

A check is a function that takes the `Setup` and yields `Finding`s. To add one, put it in `CHECKS`. If it
decides what the record is protected against, also add a line to `THREATS`. No check changes the store.
"""

import ipaddress
import os
import re
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, cast
from urllib.parse import urlsplit

from arcaeon_instrument._internal.ledger.entries import key_fingerprint
from arcaeon_instrument._internal.ledger.lines import records_in, row_in, split_lines
from arcaeon_instrument._internal.ledger.names import LedgerName, newest_of_each
from arcaeon_instrument._internal.policy.rules import CallPolicy
from arcaeon_instrument._internal.proof.anchors import Anchors
from arcaeon_instrument._internal.proof.notes import BadNote, Checkpoint, Origin
from arcaeon_instrument._internal.proof.signing import newest_record, signer_for
from arcaeon_instrument._internal.proof.witnesses import Statement, Witness
from arcaeon_instrument._internal.proof.witnesses.bucket import BucketWitness
from arcaeon_instrument._internal.proof.witnesses.clients import HostedWitness
from arcaeon_instrument._internal.proof.witnesses.pins import WitnessStore
from arcaeon_instrument._internal.proof.witnesses.publishing import witnesses_named
from arcaeon_instrument._internal.reading import exists, follows_damage, opening_of
from arcaeon_instrument._internal.recording.options import (
    VARIABLES,
    default_namespace,
    from_environment,
    unknown_variables,
)
from arcaeon_instrument._internal.recording.recorder import Recorder
from arcaeon_instrument._internal.store.folder.store import FolderStore
from arcaeon_instrument._internal.store.keyring import (
    CONTENT_KEY_VARIABLE,
    PUBLIC_KEY_VARIABLE,
    expected_public_keys,
)
from arcaeon_instrument._internal.store.protocol import Store
from arcaeon_instrument._internal.store.rules import SIGNING_KEY_VARIABLE, SUBJECT_KEY_VARIABLE, find_key
from arcaeon_instrument._internal.verify.witnesses import seconds_at
from arcaeon_instrument.errors import ArcaeonError, InvalidInputError, StoreUnavailableError

if TYPE_CHECKING:
    from arcaeon_instrument._internal.store.postgres.store import PostgresStore

MOUNTS = Path("/proc/self/mountinfo")
CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
# Kubernetes, Lambda, ECS, Cloud Run and Heroku set these.
CONTAINER_VARIABLES = (
    "KUBERNETES_SERVICE_HOST",
    "AWS_LAMBDA_FUNCTION_NAME",
    "ECS_CONTAINER_METADATA_URI_V4",
    "K_SERVICE",
    "DYNO",
)
_OVERDUE_SECONDS = 600
_MOST_CLOCK_ERROR_SECONDS = 30
_LEAST_FREE_BYTES = 256 << 20
_MOST_NAMED = 5


class Finding(NamedTuple):
    """One result of a check. A `note` is a fact that is neither a protection nor a weakness."""

    level: Literal["ok", "note", "weak", "failed"]
    text: str
    next_step: str | None = None


ok, note = partial(Finding, "ok"), partial(Finding, "note")
weak, failed = partial(Finding, "weak"), partial(Finding, "failed")


@dataclass
class Setup:
    """What the checks look at."""

    recorder: Recorder
    witnesses: list[Witness]
    policy: CallPolicy | None
    ledgers: list[LedgerName] = field(default_factory=list)  # These are the newest of each namespace.

    @property
    def store(self) -> Store:
        return self.recorder.store

    @property
    def folder(self) -> Path | None:
        return Path(self.store.location) if isinstance(self.store, FolderStore) else None

    @property
    def database(self) -> "PostgresStore | None":
        return None if self.folder else cast("PostgresStore", self.store)


def check_settings(setup: Setup) -> Iterator[Finding]:
    from arcaeon_instrument._internal.exporters.periodic import positive  # This loads OpenTelemetry.

    for name in VARIABLES:
        if name.endswith(("_SECONDS", "_ROWS", "_BYTES")):
            positive(name.removeprefix("ARCAEON_").lower(), None, 1)
    Anchors((from_environment("calendars") or "").split(), from_environment("tsa"))
    yield ok("The settings are valid.")
    for name, meant in unknown_variables().items():
        yield weak(
            f"{name} is not a setting, so it is ignored.", f"Rename it to {meant}." if meant else "Remove it."
        )
    if not setup.recorder.internal.fails_closed:
        yield weak("A tool runs even if its call cannot be recorded.", "Remove ARCAEON_ON_FAILURE.")
    if setup.folder and not setup.recorder.internal.writers[0].durable:
        yield weak("A power cut can lose the record of a tool that ran.", "Remove ARCAEON_DURABILITY.")


def check_store(setup: Setup) -> Iterator[Finding]:
    store = setup.store
    try:
        store.check_writable(setup.recorder.namespace, try_a_write=True)
        yield ok(f"Calls can be recorded in {store.location}.")
    except StoreUnavailableError:
        raise
    except (ArcaeonError, OSError) as error:
        yield failed(f"Calls cannot be recorded: {error}.", "Fix this first, and then run `doctor` again.")
    setup.ledgers = newest_of_each(store.ledgers())
    if not setup.ledgers:
        yield note("It has no ledger yet. If you expected one, check ARCAEON_STORE.")
    if missing := [name for name in setup.ledgers if not exists(store, name)]:
        yield failed(f"The rows of {_named(missing)} are missing.", "Run `verify`, and restore a backup.")
    if restarted := [name for name in setup.ledgers if follows_damage(store, name)]:
        yield weak(
            f"A writer found damage, and went on in {_named(restarted)}.",
            "Run `verify` to see the damage. Once you have dealt with it, run `rotate`.",
        )
    if setup.database and setup.database.server_state().is_owner:
        yield weak(
            "This database user owns the ledgers, so the agent could change or delete them.",
            "Connect as a user that has only the role arcaeon_agent. `database roles` prints the roles.",
        )
    private = setup.folder and setup.folder / "private"
    if private and os.name == "posix" and private.is_dir() and private.stat().st_mode & 0o007:
        yield weak(f"Every user of this machine can enter {private}.", f"Run `chmod o-rwx {private}`.")


def check_disk(setup: Setup) -> Iterator[Finding]:
    if setup.database and not setup.database.server_state().syncs:
        yield weak(
            "The database does not sync, so a power cut can destroy it.", "Turn on its setting `fsync`."
        )
    elif setup.folder is None:
        yield ok("The store is a database, which outlives this process's machine or container.")
    elif place := _temporary_place(setup.folder):
        yield weak(
            f"The store is {place}. The records are lost with it, and each replica has a store of its own.",
            "Set ARCAEON_STORE to a folder on a persistent volume, or to a PostgreSQL database.",
        )
    else:
        yield ok("The store is not in memory, or on a disk that is known to be a container's own.")
    if setup.folder:
        existing = next(each for each in (setup.folder, *setup.folder.parents) if each.exists())
        if (free := shutil.disk_usage(existing).free) < _LEAST_FREE_BYTES:
            yield weak(
                f"Only {free >> 20} MiB are free.", "Make room. Once the disk is full, tools are refused."
            )


def _temporary_place(folder: Path) -> str | None:
    """Describe the folder's disk if it does not outlive a container or a restart."""
    point, source, kind = Path(folder.anchor), "", ""
    with suppress(OSError):
        for line in MOUNTS.read_text("utf-8", "replace").splitlines():
            mount, _, system = line.partition(" - ")
            # The file spells a space in a path as \040. A later mount hides an earlier one.
            mounted = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), mount.split()[4]))
            if folder.is_relative_to(mounted) and mounted.is_relative_to(point):
                point, source, kind = mounted, mount.split()[3], system.split()[0]
    if "kubernetes.io~empty-dir" in source:
        return "in an emptyDir volume, which ends with its pod"
    if kind in ("tmpfs", "ramfs"):
        return "in memory, which a restart clears"
    is_in_container = any(map(os.path.exists, CONTAINER_FILES)) or any(map(os.getenv, CONTAINER_VARIABLES))
    is_lambdas_disk = point == Path("/tmp") and "AWS_LAMBDA_FUNCTION_NAME" in os.environ
    if "overlay" in kind or is_lambdas_disk or (is_in_container and point == Path("/")):
        return "on the container's own disk, which ends with the container"
    return None


def check_signing(setup: Setup) -> Iterator[Finding]:
    store, seed = setup.store, setup.store.signing_seed()
    records = {name: newest_record(store, name) for name in setup.ledgers}
    has_key_inside = setup.folder and (setup.folder / "private" / "signing.key").exists()
    if find_key(SIGNING_KEY_VARIABLE, None) and not has_key_inside:
        yield ok(f"The signing key comes from {SIGNING_KEY_VARIABLE}.")
    elif setup.folder:
        yield weak(
            "The signing key is kept in the store, so whoever can change the store can also sign it again.",
            f"Move private/signing.key out of the store, and set {SIGNING_KEY_VARIABLE} to its new path. "
            "For a new store, make a key with `openssl rand -hex 32`.",
        )
    elif any(records.values()):
        yield ok("This host has no signing key, and another host signs the ledgers.")
    else:
        yield weak(
            "This host has no signing key, and nothing has been signed yet.",
            f"Run `pin` or `seal` every minute, on a host that has {SIGNING_KEY_VARIABLE}.",
        )
    with_another_key = []
    for name, record in records.items():
        origin = Origin.of(opening_of(store, name))
        if seed and record and origin and record.vkey != str(signer_for(seed, origin).key):
            with_another_key.append(name)
    if with_another_key:
        yield weak(
            f"{_named(with_another_key)} was last signed with another key than this host's.",
            f"Give every host the same {SIGNING_KEY_VARIABLE}. After a new key, run `rotate --new-key`.",
        )
    if late := [
        name for name, record in records.items() if _waits(store, name, record.length if record else 0)
    ]:
        yield weak(
            f"Rows of {_named(late)} have waited over {_OVERDUE_SECONDS // 60} minutes for a signature.",
            "Run `pin` or `seal` on a host that has the signing key, and check the job that should do so.",
        )


def check_subject_key(setup: Setup) -> Iterator[Finding]:
    advice = f"Give every host the same {SUBJECT_KEY_VARIABLE}."
    try:
        key = setup.store.subject_key()
    except ArcaeonError as error:
        yield failed(f"This host's subject key cannot be used: {error}.", advice)
        return
    if key is None and setup.database:
        yield weak("This host has no subject key, so its calls cannot be found or erased by subject.", advice)
    elif key is None:
        yield note("This host has no subject key. A new store makes one with its first call.")
    else:
        yield ok(f"Its fingerprint is {key_fingerprint(key)}. Every host must show the same one.")
        if key == setup.store.signing_seed():
            yield weak(
                "It is also the signing key, so auditors who get it can sign.", "Change the signing key."
            )
        openings = {name: opening_of(setup.store, name) for name in setup.ledgers}
        ours = key_fingerprint(key)
        if others := [name for name, row in openings.items() if row and row.get("subject_key") != ours]:
            yield weak(
                f"{_named(others)} was begun by a host with another subject key, or with none. "
                "A search by subject misses that host's calls.",
                f"{advice} Then run `rotate`.",
            )


def check_content_key(setup: Setup) -> Iterator[Finding]:
    store = setup.store
    public_keys, kept_at = store.keyring().public_keys(), store.keyring().private_key_file
    held = {key.public for key in store.content_keys()}
    make_one = "Run `content-key new --out FILE`, and keep that file where agents cannot read it."
    if not public_keys and setup.database:
        yield weak(
            "The database has none, so its dumps, logs and replicas hold content in the clear.", make_one
        )
    elif (kept_at and kept_at.exists()) or not (public_keys or held or expected_public_keys()):
        yield weak("The private key is kept in the store, so the agent can read all content.", make_one)
    elif held and public_keys and held.isdisjoint(public_keys):
        yield weak(
            f"{CONTENT_KEY_VARIABLE} is not this store's key, so no content can be read here.",
            "Give readers the file that `content-key` wrote last. Agents need none.",
        )
    elif held:
        yield weak(
            "This host has the private key, so an agent here can read all content.",
            f"Set {CONTENT_KEY_VARIABLE} only for the people and jobs that read.",
        )
    else:
        yield ok("Content is encrypted, and this host has only the public key.")
        if not expected_public_keys():
            yield note(
                "Whoever can change the store could put in a key of their own. "
                f"To prevent that, set {PUBLIC_KEY_VARIABLE}={public_keys[0]}"
            )
    if len(public_keys) > 1:
        yield weak(
            "A rotation is under way, or was interrupted.", "Run the same `content-key` command again."
        )


def check_backups(setup: Setup) -> Iterator[Finding]:
    """Say what to back up. Nothing here can see whether that is done."""
    kept_at = setup.store.keyring().private_key_file
    if setup.folder:
        records = f"{setup.folder}, without cache/, private/keyring/, private/*.key and private/spool/inbox.*"
        keyring = str(setup.folder / "private" / "keyring")
    elif setup.store.keyring().public_keys():
        records = "the database, without the data of arcaeon.keyring and arcaeon.parcels"
        keyring = "the tables arcaeon.keyring and arcaeon.public_keys"
    else:
        yield note("Back up the database. Keep the subject key and the signing key in a secret manager.")
        return
    content_key = (
        f"the content key ({kept_at})" if kept_at and kept_at.exists() else "the private content key"
    )
    yield note(f"Back up {records}. Keep those copies for as long as you need the records.")
    yield note(
        f"Right after each such backup, copy {keyring} to another place. Without it, no content can be read. "
        "Keep those copies only for as long as an erasure may take, such as 30 days, but always the newest."
    )
    yield note(f"Keep {content_key}, the subject key and the signing key in a secret manager, for good.")


def check_witnesses(setup: Setup) -> Iterator[Finding]:
    if not setup.witnesses:
        yield weak(
            "No witness is named, so nobody would notice if a ledger were cut short or replaced.",
            "Run `witness` on a machine that other people control, and set ARCAEON_WITNESS to its URL. "
            "If a job publishes for this host, name its witness with --witness.",
        )
    for witness in setup.witnesses:
        yield from _check_witness(setup, witness)
        if _is_on_this_machine(witness):
            yield weak(
                f"{witness.label} is on this machine, so whoever controls the machine can change it too.",
                "Use a witness that other people control.",
            )


def _check_witness(setup: Setup, witness: Witness) -> Iterator[Finding]:
    store, label = setup.store, witness.label
    names = setup.ledgers or [LedgerName(setup.recorder.namespace)]
    try:
        statements = witness.statements({str(name): partial(store.checkpoints, name) for name in names})
    except (ArcaeonError, OSError) as error:
        secret = "its credentials" if isinstance(witness, BucketWitness) else "ARCAEON_WITNESS_KEY"
        yield weak(f"{label} could not be asked: {error}.", f"Check its address and {secret}.")
        return
    if unchecked := next((each for each in statements if each.unchecked), None):
        yield weak(f"{unchecked.by} {unchecked.unchecked}.", "Run `verify --witness` for the details.")
    else:
        yield ok(f"{label} answers.")
    if disturbed := next((each for each in statements if each.warning), None):
        yield weak(f"{label} {disturbed.warning}.", "Find out who did that, and replace their credentials.")
    if isinstance(witness, BucketWitness):
        yield _check_bucket_lock(witness)
    late, cut, shared = [], [], []
    for name in names:
        about = [each for each in statements if each.ledger == str(name)]
        ours = [each for each in about if each.store in (None, opening_of(store, name).get("store"))]
        length = _length_witnessed(store, name, ours)
        if len(ours) < len(about):
            shared.append(name)
        has_lost_a_generation = any(each.ledger == str(name.next()) and each.size for each in statements)
        if length is None or has_lost_a_generation or any(each.objection for each in ours):
            cut.append(name)
        elif _waits(store, name, length):
            late.append(name)
    if cut:
        yield failed(f"{label} has seen rows of {_named(cut)} that are not here.", "Run `verify --witness`.")
    if shared:
        yield weak(
            f"{label} knows {_named(shared)} from another store. Each store has a subject key of its own, "
            "unless you supply one.",
            "Let all replicas share one store. If this store replaces the other, run `pin --take-over`.",
        )
    if late:
        yield weak(
            f"Rows of {_named(late)} have waited over {_OVERDUE_SECONDS // 60} minutes for {label}.",
            "Run `pin`, and check the job or the agent that should publish them.",
        )


def _check_bucket_lock(witness: BucketWitness) -> Finding:
    label = witness.label
    has_object_lock = witness.bucket.has_object_lock()  # The bucket has just answered this.
    try:
        lock = witness.bucket.new_lock()
    except InvalidInputError as error:
        if has_object_lock:  # The job that publishes may have a period of its own.
            return weak(f"This host cannot publish: {error}.", "Choose a period, unless a job publishes.")
        return failed(f"Nothing can be published: {error}.", "Make a bucket with Object Lock.")
    if lock and lock.mode == "compliance":
        return ok(f"{label} would lock a new record {lock}.")
    return weak(
        f"{label} uses governance locks, which privileged users of its account can lift.",
        "Use compliance mode.",
    )


def _is_on_this_machine(witness: Witness) -> bool:
    if not isinstance(witness, HostedWitness | BucketWitness):
        return isinstance(witness, WitnessStore)
    url = witness.bucket.endpoint if isinstance(witness, BucketWitness) else witness.label
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host in ("localhost", socket.gethostname().lower())


def _length_witnessed(store: Store, name: LedgerName, statements: list[Statement]) -> int | None:
    """Return how many bytes of a ledger these statements cover, or None if they are ahead of the ledger."""
    size = max((each.size for each in statements), default=0)
    with suppress(FileNotFoundError, BadNote), store.checkpoints(name) as snapshot:
        for record in records_in(snapshot.lines_backward()):
            if Checkpoint.in_note(record.checkpoint).size == size:
                return record.length
    # A pin need not belong to a checkpoint, so the rows are counted.
    length = 0
    with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
        for line in islice(chain.from_iterable(split_lines(snapshot.chunks())), size):
            length += len(line) + 1
            size -= 1
    return None if size else length


def _waits(store: Store, name: LedgerName, covered: int) -> bool:
    """Return whether a row after the first `covered` bytes is overdue. A `sealed` row never is."""
    with suppress(FileNotFoundError), store.snapshot(name) as snapshot:
        for line in chain.from_iterable(split_lines(snapshot.chunks(covered))):
            row = row_in(line) or {}
            if row.get("op") != "sealed" and (written := seconds_at(row.get("ts"))):
                return time.time() - written > _OVERDUE_SECONDS
    return False


def check_clock(setup: Setup) -> Iterator[Finding]:
    offsets = {}
    for witness in setup.witnesses:
        if isinstance(witness, HostedWitness) and witness.clock_offset is not None:
            offsets[witness.label] = witness.clock_offset
    if setup.database:
        offsets["the database"] = time.time() - setup.database.server_state().time
    for name in setup.ledgers:
        with suppress(FileNotFoundError), setup.store.snapshot(name) as snapshot:
            row = next(filter(None, map(row_in, islice(snapshot.lines_backward(), 3))), {})
            offset = time.time() - (seconds_at(row.get("ts")) or 0)
            if offset < -_MOST_CLOCK_ERROR_SECONDS:
                offsets[f"the newest row of {name}"] = offset
                break
    if not offsets:
        yield note("It was not checked, because there is no database or witness server to compare it with.")
    for source, offset in offsets.items():
        if abs(offset) <= _MOST_CLOCK_ERROR_SECONDS:
            yield ok(f"It agrees with {source}.")
        else:
            yield weak(
                f"It is {abs(offset):,.0f} seconds {'ahead of' if offset > 0 else 'behind'} {source}, "
                "so calls may be recorded with the wrong time.",
                "Synchronise the clocks of all hosts, for example with NTP.",
            )


def check_policy(setup: Setup) -> Iterator[Finding]:
    if setup.policy is None:
        yield note("There is none, so every call is allowed. To limit calls, set ARCAEON_POLICY.")
    elif setup.policy.enforces:
        yield ok(f"Version {setup.policy.version} is enforced.")
    else:
        yield weak(
            f"Version {setup.policy.version} only observes, and stops no call.", 'Set mode = "enforce".'
        )


def check_frameworks(setup: Setup) -> Iterator[Finding]:
    from arcaeon_instrument._internal.adapters.attaching import framework_states

    with redirect_stdout(sys.stderr):  # Some frameworks print when they are imported.
        states = framework_states(check=True)
    if not states:
        yield note("None that we have an adapter for is installed. Tool spans and @record_tool still work.")
    for each in states:
        if each.problem:
            yield failed(
                f"The calls of {each.title} {each.version} cannot be recorded ({each.problem}).",
                f"Install versions of {each.distribution} and arcaeon-instrument that work together.",
            )
        else:
            yield ok(f"The calls of {each.title} {each.version} are recorded after instrument().")


def _named(names: list[LedgerName]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(map(str, names[:_MOST_NAMED])) + (f" and {more:,} more" if more > 0 else "")


# The checks run in this order. "Store" lists the ledgers for the later ones, and "Clock" uses the answers
# that "Witness" got.
CHECKS: dict[str, Callable[[Setup], Iterator[Finding]]] = {
    "Settings": check_settings,
    "Store": check_store,
    "Disk": check_disk,
    "Signing": check_signing,
    "Subject key": check_subject_key,
    "Content key": check_content_key,
    "Backups": check_backups,
    "Witness": check_witnesses,
    "Clock": check_clock,
    "Policy": check_policy,
    "Frameworks": check_frameworks,
}

# The record is protected against each of these if one of the named checks is sound. None means always.
THREATS: dict[str, tuple[str, ...] | None] = {
    "damage, and edits by someone who does not rebuild the hash chain": None,
    "someone who can write to the store, and rebuilds the hash chain": ("Signing", "Witness"),
    "someone who has the signing key, cuts a ledger short, or restores an old copy": ("Witness",),
    "an agent, or someone with a copy of the store, who reads the recorded content": ("Content key",),
    "losing the records when this container is replaced or restarted": ("Disk",),
    "a misled model that asks for a call which it should not make": ("Policy",),
    "hostile code in the agent's process, which can skip or forge new calls": (),
}

Findings = dict[str, list[Finding]]


def examine(store: str | None, namespace: str | None, named: tuple[str, ...], policy: str | None) -> Findings:
    """Run every check. If the settings are so wrong that `instrument()` would raise, report only that."""
    try:
        recorder = Recorder(namespace or default_namespace(), store=store, policy=policy)
        setup = Setup(recorder, witnesses_named(named), CallPolicy.read(policy) if policy else None)
    except ArcaeonError as error:
        return {
            "Settings": [failed(f"The agent cannot start: {error}.", "Fix this to see the other checks.")]
        }
    findings: Findings = {}
    for topic, check in CHECKS.items():
        found = findings[topic] = []
        try:
            for finding in check(setup):
                found.append(finding)
        except StoreUnavailableError as error:
            advice = "Check that the database is running, and ARCAEON_STORE. The other checks need it."
            found.append(failed(f"Calls cannot be recorded in {error}.", advice))
            break
        except (ArcaeonError, OSError) as error:
            found.append(
                failed(f"This check could not finish: {error}.", "Fix that, and run `doctor` again.")
            )
    return findings


def threats_for(findings: Findings) -> tuple[list[str], list[str]]:
    """Return what the record is protected against, and what it is not."""
    levels = {topic: {each.level for each in found} - {"note"} for topic, found in findings.items()}
    if any("failed" in each for each in levels.values()):
        return [], list(THREATS)
    sound = {topic for topic, each in levels.items() if each == {"ok"}}
    protected = [threat for threat, topics in THREATS.items() if topics is None or sound.intersection(topics)]
    return protected, [threat for threat in THREATS if threat not in protected]
