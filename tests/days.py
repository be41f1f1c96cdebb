"""Helpers that record runs on earlier days, and timestamp services on loopback."""

import json
import subprocess
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from unittest import mock

from helpers import cli, respond, rows, web_server
from opentimestamps.core.notary import BitcoinBlockHeaderAttestation, PendingAttestation
from opentimestamps.core.op import OpSHA256
from opentimestamps.core.serialize import BytesSerializationContext
from opentimestamps.core.timestamp import Timestamp

from arcaeon_instrument import Recorder, record_tool


def date(days_ago):
    return (datetime.now(UTC) - timedelta(days_ago)).date().isoformat()


def earlier(days):
    """Return a context in which the clock reads this many days earlier."""
    clock = time.time_ns
    return mock.patch("time.time_ns", lambda: clock() - days * 86_400 * 10**9)


def record_runs(store, count=1, days_ago=0, namespace="billing"):
    """Record runs of one call each, and return their ids."""
    ids = []
    with earlier(days_ago), Recorder(namespace, store=store) as recorder:
        for _ in range(count):
            with recorder.run("nightly") as run:
                record_tool(id, recorder=recorder)(1)
            ids.append(run.id)
    return ids


def records(store, name="billing"):
    return [row["record"] for row in rows(store, name) if row["op"] == "run.end"]


def day(store, days_ago):
    return json.loads((store / "days" / f"{date(days_ago)}.json").read_bytes())


def proof_of(run):
    return json.loads(cli("prove", run).stdout)


@contextmanager
def calendar(*, pool_of=()):
    """Run an OpenTimestamps calendar. Set its `height` to have it name a block.

    With `pool_of` it acts as a pool, whose stamps name those URLs instead of its own.
    """

    class State:
        height = None
        up = True
        asked = 0

    def answer(request):
        State.asked += 1
        if request.path == "/digest":
            stamp = Timestamp(request.rfile.read(32))
            stamp.ops.add(OpSHA256()).attestations.update(map(PendingAttestation, pool_of or [State.url]))
        else:
            stamp = Timestamp(bytes.fromhex(request.path.rpartition("/")[2]))
            stamp.ops.add(OpSHA256()).attestations.add(BitcoinBlockHeaderAttestation(State.height or 0))
        context = BytesSerializationContext()
        stamp.serialize(context)
        status = 200 if State.height or request.command == "POST" else 404
        respond(request, context.getbytes(), status if State.up else 503)

    with web_server(answer) as State.url:
        yield State


TSA_CONFIG = """
[tsa]
default_tsa = local
[local]
serial = serial
signer_cert = tsa.pem
signer_key = tsa.key
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256, sha512
ess_cert_id_alg = sha256
"""


@contextmanager
def authority(folder, *, alter=lambda reply: reply):
    """Run `openssl ts` as a timestamp authority, whose root certificate is root.pem in `folder`.

    Each reply carries the root and the authority's certificate, and passes through `alter`.
    """

    def openssl(arguments, given=None):
        return subprocess.run(
            ["openssl", *arguments.split()], cwd=folder, input=given, capture_output=True, check=True
        ).stdout

    folder.mkdir()
    (folder / "tsa.cnf").write_text(TSA_CONFIG)
    (folder / "serial").write_text("01\n")
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    openssl(f"{new} -subj /CN=root -keyout root.key -out root.pem")
    purpose = "-addext extendedKeyUsage=critical,timeStamping -addext basicConstraints=critical,CA:FALSE"
    openssl(f"{new} -subj /CN=tsa -keyout tsa.key -out tsa.pem -CA root.pem -CAkey root.key {purpose}")

    def answer(request):
        query = request.rfile.read(int(request.headers["Content-Length"]))
        respond(
            request, alter(openssl("ts -reply -config tsa.cnf -chain root.pem -queryfile /dev/stdin", query))
        )

    with web_server(answer) as url:
        yield url
