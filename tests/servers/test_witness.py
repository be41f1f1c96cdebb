"""Our witness server, as a real process."""

from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import httpx
import pytest
from arcaeon.record import ledger as theirs
from arcaeon.record.ledger.witness import HostedWitness as TheirClient
from helpers import cli, record, stored_bytes
from witnesses import WitnessProcess

from arcaeon_instrument import HostedWitness, Ledger, publish_head, verify_against_witness
from arcaeon_instrument._internal.proof import merkle
from arcaeon_instrument._internal.proof.notes import LOG, Checkpoint, Consistency, Key, Note, Signer
from arcaeon_instrument._internal.servers import witness_state as state


def request(witness, path, key=None, **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    method = "POST" if options.keys() & {"json", "content"} else "GET"
    return httpx.request(method, witness.url + path, headers=headers, verify=False, **options)


class Log:
    """A log of one-byte entries, which talks to the witness in raw requests."""

    def __init__(self, witness, origin, seed=0, entries=b"abcdefgh"):
        self.witness = witness
        self.signer = Signer(origin, LOG, bytes([seed]) * 32)
        self.leaves = [merkle.leaf_hash(bytes([entry])) for entry in entries]

    def enrol(self, key=None):
        return request(
            self.witness, "/api/enrol", key or self.witness.key, json={"vkey": str(self.signer.key)}
        )

    def add(self, old, size, proof=None):
        note = self.signer.sign(
            str(Checkpoint(self.signer.key.name, size, merkle.root_of(self.leaves[:size])))
        )
        if proof is None:
            proof = merkle.prove_consistency(min(old, size), size, self._subtree)
        return request(self.witness, "/add-checkpoint", content=str(Consistency(old, proof, note)))

    def _subtree(self, level, index):
        return merkle.root_of(self.leaves[index << level : index + 1 << level])


def test_add_checkpoint_answers_as_c2sp_says(witness, namespace):
    log = Log(witness, namespace)
    fork = Log(witness, namespace, entries=b"aXcdefgh")
    stranger = Log(witness, namespace, seed=1)
    assert log.add(0, 3).status_code == 404
    assert [each.enrol().status_code for each in (log, log, stranger)] == [200, 200, 409]
    assert (stranger.add(0, 3).status_code, log.add(4, 3).status_code) == (403, 400)
    assert (log.add(0, 3, [bytes(32)]).status_code, log.add(0, 3).status_code) == (422, 200)
    stale = log.add(0, 5)
    assert (stale.status_code, stale.text, stale.headers["content-type"]) == (409, "3\n", "text/x.tlog.size")
    assert [answer.status_code for answer in (fork.add(3, 3), fork.add(3, 7), log.add(3, 7, []))] == [422] * 3
    assert log.add(3, 7).status_code == log.add(7, 7).status_code == 200
    note = Note.parse(request(witness, f"/{sha256(namespace.encode()).hexdigest()}/checkpoint").text)
    assert Checkpoint.in_note(note).size == 7 and Key.parse(witness.vkey).signature_on(note)


def test_of_racing_forks_one_is_cosigned(witness, namespace):
    forks = [Log(witness, namespace, entries=[0, number]) for number in range(8)]
    forks[0].enrol()
    forks[0].add(0, 1)
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda fork: fork.add(1, 2).status_code, forks)) == [200] + [409] * 7


def test_what_it_answered_survives_a_kill(tmp_path):
    with WitnessProcess(tmp_path / "w") as witness:
        assert witness.url.startswith("http://127.0.0.1:")
        log = Log(witness, "log")
        vkey = witness.vkey
        log.enrol()
        log.add(0, 5)
        witness.kill()
        witness.start()
        assert (log.add(0, 2).text, witness.vkey) == ("5\n", vkey)
    (tmp_path / "w" / "witness.db").unlink()
    assert "restore" in cli("witness", "serve", "--folder", "w", "--port", 0).stderr


def test_arcaeons_client_pins_and_ours_reads_the_history(witness, namespace):
    ledger = Ledger("log.jsonl")
    client = HostedWitness(witness.url)
    for rows in (1, 2):
        chain = ledger.append({})
        pin = theirs.publish_head(
            TheirClient(witness.url, witness.key), namespace, theirs.Ledger(ledger.path)
        )
        assert (pin["rows"], pin["chain"]) == (rows, chain) and pin["pinned_at"] and pin["seq"]
    assert client.latest(namespace)["chain"] == chain
    assert [pin["rows"] for pin in client.history(namespace)] == [1, 2]
    result = verify_against_witness(client, namespace, ledger)
    assert (result.verdict, result.witness_self_integrity) == ("consistent", "verified")

    ledger.path.unlink()
    for number in range(3):
        ledger.append({"again": number})
    with pytest.raises(ValueError, match="rewritten"):
        publish_head(client, namespace, ledger)
    theirs.publish_head(TheirClient(witness.url, witness.key), namespace, theirs.Ledger(ledger.path))
    assert verify_against_witness(client, namespace, ledger).verdict == "rewritten"
    assert cli("verify", ledger.path, "--witness", witness.url, "--namespace", namespace).returncode == 1


def test_pinning_the_same_head_again_stores_nothing(witness, namespace):
    ledger = Ledger("log.jsonl")
    ledger.append({})
    client = HostedWitness(witness.url)
    assert publish_head(client, namespace, ledger) == publish_head(client, namespace, ledger)
    assert len(client.history(namespace)) == 1


def test_of_racing_stores_one_gets_the_namespace(witness, namespace):
    logs = [Log(witness, f"arcaeon/{number:032x}/{namespace}/1") for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda log: log.enrol().status_code, logs)) == [200] + [409] * 7


def test_keys_are_scoped_and_can_be_revoked(witness, namespace):
    writer = witness.add_key(f"{namespace}-*")
    reader = witness.add_key(f"{namespace}-a", "--read-only")

    def pin(key, name):
        body = {"namespace": name, "rows": 1, "chain": "a" * 32}
        return request(witness, "/api/pin", key, json=body).status_code

    def read(key, name):
        return {
            request(witness, f"/api/{what}?ns={name}", key).status_code
            for what in ("latest", "history", "checkpoints")
        }

    own, other = f"{namespace}-a", f"{namespace}-b"
    assert pin(None, own) == pin("wrong", own) == 401
    assert pin(reader, own) == pin(writer, namespace) == 403
    assert pin(writer, own) == 201
    assert [read(None, own), read(reader, other), read(reader, own)] == [{401}, {403}, {200}]
    assert Log(witness, f"arcaeon/{'0' * 32}/{namespace}/1").enrol(writer).status_code == 403
    key_id = writer.split("_")[1]
    assert key_id in cli("witness", "keys", "--folder", witness.folder).stdout
    cli("witness", "revoke", key_id, "--folder", witness.folder)
    assert pin(writer, own) == 401


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/add-checkpoint", b"x" * 20_000, 413),
        ("/add-checkpoint", b"old 01\n\n", 400),
        ("/add-checkpoint", b"\xff", 400),
        ("/api/enrol", b"[" * 9000, 400),
        ("/api/pin", b'{"namespace": "n", "rows": 1, "chain": "some content"}', 400),
        ("/api/pin", b'{"namespace": "../n", "rows": 1, "chain": "%b"}' % (b"a" * 32), 400),
        ("/api/pin", b'{"namespace": "n", "rows": true, "chain": "%b"}' % (b"a" * 32), 400),
    ],
    ids=range(7),
)
def test_bad_requests_are_refused(witness, path, body, status):
    assert request(witness, path, witness.key, content=body).status_code == status


def test_it_holds_fingerprints_only(store, witness, namespace):
    record(store, 1, namespace)
    cli("pin", "--witness", witness.url)
    held = stored_bytes(witness.folder)
    assert namespace.encode() in held and b"tool.start" not in held and witness.key.encode() not in held


def test_a_history_longer_than_a_page_is_read_whole(tmp_path):
    with WitnessProcess(tmp_path / "w") as witness:
        database = state.Database(witness.folder)
        database._connection.execute("PRAGMA synchronous = OFF")
        for rows in range(1, state.PAGE + 3):
            state.add_pin(database, state.Grant("", ["*"], True), state.PinRequest("n", rows, "a" * 32))
        database.close()
        assert len(HostedWitness(witness.url, witness.key).history("n")) == state.PAGE + 2
