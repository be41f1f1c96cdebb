"""The witness's HTTP interface."""

import re
import socket
import sqlite3
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from arcaeon_instrument.proof.checkpoints import Consistency
from arcaeon_instrument.proof.notes import Key
from arcaeon_instrument.servers.http import body_of, refused, run_server
from arcaeon_instrument.servers.refusal import Refusal
from arcaeon_instrument.servers.witness import cosigning, pinning
from arcaeon_instrument.servers.witness.access import Grant, grant_for
from arcaeon_instrument.servers.witness.database import Database

MAX_BODY_BYTES = 16 << 10
BODY_SECONDS = 10


class _Enrolment(msgspec.Struct):
    vkey: str


def witness_app(database: Database) -> Starlette:
    def grant(request: Request) -> Grant:
        return grant_for(database, request.headers.get("authorization", ""))

    def readable(request: Request) -> tuple[str, int]:
        namespace = pinning.namespace_of(request.query_params.get("ns", ""), grant(request))
        if not re.fullmatch("[0-9]{1,18}", after := request.query_params.get("after", "0")):
            raise Refusal(400, "`after` is the `next` of the page before")
        return namespace, int(after)

    def enrol(request: Request, body: bytes) -> dict[str, Any]:
        granted = grant(request)
        key = Key.parse(msgspec.json.decode(body, type=_Enrolment).vkey)
        cosigning.enrol(database, granted, key)
        return {"origin": key.name}

    def pin(request: Request, body: bytes) -> dict[str, Any]:
        return pinning.add_pin(database, grant(request), msgspec.json.decode(body, type=pinning.PinRequest))

    def latest(request: Request, _: bytes) -> dict[str, Any]:
        return pinning.latest_pin(database, grant(request), request.query_params.get("ns", ""))

    def namespaces(request: Request, _: bytes) -> dict[str, Any]:
        return cosigning.namespaces_of(database, grant(request), request.query_params.get("store", ""))

    def add_checkpoint(_: Request, body: bytes) -> str:
        """As C2SP has it, the log's own signature is the credential."""
        return str(cosigning.add_checkpoint(database, Consistency.parse(body.decode())))

    return Starlette(
        routes=[
            _route("POST", "/add-checkpoint", add_checkpoint),
            _route(
                "GET",
                "/{origin}/checkpoint",
                lambda r, _: cosigning.newest_note(database, r.path_params["origin"]),
            ),
            _route("GET", "/api/witness", lambda *_: {"vkey": str(database.signer.key)}),
            _route("POST", "/api/enrol", enrol),
            _route(
                "GET",
                "/api/checkpoints",
                lambda request, _: cosigning.sightings(database, *readable(request)),
            ),
            _route("GET", "/api/namespaces", namespaces),
            _route("POST", "/api/pin", pin, status=201),
            _route("GET", "/api/latest", latest),
            _route("GET", "/api/history", lambda request, _: pinning.history(database, *readable(request))),
        ]
    )


def serve(database: Database, listener: socket.socket) -> None:
    run_server(witness_app(database), listener)


def _route(method: str, path: str, answer: Callable[[Request, bytes], object], status: int = 200) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            result = await run_in_threadpool(
                answer, request, await body_of(request, MAX_BODY_BYTES, BODY_SECONDS)
            )
        except Refusal as refusal:
            return _refused(refusal)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            return _refused(Refusal(400, f"the request is malformed: {error}"))
        except sqlite3.Error as error:
            return _refused(Refusal(503, f"the witness cannot use its database: {error}"))
        return (
            Response(result, status, media_type="text/plain")
            if isinstance(result, str)
            else JSONResponse(result, status)
        )

    return Route(path, endpoint, methods=[method])


def _refused(refusal: Refusal) -> Response:
    return refused(refusal, f"{refusal.message}\n".encode(errors="replace"), refusal.media_type)
