"""The witness's HTTP interface. `witness_state` has its rules and its database.

The routes outside `/api/` are those of c2sp.org/tlog-witness. They need no bearer key, because the log's
own signature is the credential. No GET request changes anything.
"""

import re
import sqlite3
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from arcaeon_instrument._internal.proof.notes import Consistency, Key
from arcaeon_instrument._internal.servers import Refusal
from arcaeon_instrument._internal.servers import witness_state as state
from arcaeon_instrument._internal.servers.http import body_of, refused

MAX_BODY_BYTES = 16 << 10
BODY_SECONDS = 10

# A handler takes a request and its body. It returns a string for plain text, or a dict for JSON.
Handler = Callable[[Request, bytes], str | dict[str, Any]]


class _Enrolment(msgspec.Struct):
    vkey: str
    take_over: bool = False


def witness_app(database: state.Database) -> Starlette:
    def grant(request: Request) -> state.Grant:
        return state.grant_for(database, request.headers.get("authorization", ""))

    def page_asked_for(request: Request) -> tuple[str, int]:
        namespace = state.namespace_of(request.query_params.get("ns", ""), grant(request))
        after = request.query_params.get("after", "0")
        if not re.fullmatch("[0-9]{1,18}", after):
            raise Refusal(400, "`after` must be the `next` of the page before")
        return namespace, int(after)

    def add_checkpoint(_: Request, body: bytes) -> str:
        return str(state.add_checkpoint(database, Consistency.parse(body.decode())))

    def newest_checkpoint(request: Request, _: bytes) -> str:
        return state.newest_note(database, request.path_params["origin_hash"])

    def public_key(_request: Request, _body: bytes) -> dict[str, Any]:
        return {"vkey": str(database.signer.key)}

    def enrol(request: Request, body: bytes) -> dict[str, Any]:
        granted = grant(request)
        enrolment = msgspec.json.decode(body, type=_Enrolment)
        key = Key.parse(enrolment.vkey)
        state.enrol(database, granted, key, take_over=enrolment.take_over)
        return {"origin": key.name}

    def checkpoint_history(request: Request, _: bytes) -> dict[str, Any]:
        return state.checkpoint_history(database, *page_asked_for(request))

    def namespaces(request: Request, _: bytes) -> dict[str, Any]:
        return state.namespaces_of(database, grant(request), request.query_params.get("store", ""))

    def add_pin(request: Request, body: bytes) -> dict[str, Any]:
        return state.add_pin(database, grant(request), msgspec.json.decode(body, type=state.PinRequest))

    def latest_pin(request: Request, _: bytes) -> dict[str, Any]:
        return state.latest_pin(database, grant(request), request.query_params.get("ns", ""))

    def pin_history(request: Request, _: bytes) -> dict[str, Any]:
        return state.pin_history(database, *page_asked_for(request))

    return Starlette(
        routes=[
            _route("POST", "/add-checkpoint", add_checkpoint),
            _route("GET", "/{origin_hash}/checkpoint", newest_checkpoint),
            _route("GET", "/api/witness", public_key),
            _route("POST", "/api/enrol", enrol),
            _route("GET", "/api/checkpoints", checkpoint_history),
            _route("GET", "/api/namespaces", namespaces),
            _route("POST", "/api/pin", add_pin, status=201),
            _route("GET", "/api/latest", latest_pin),
            _route("GET", "/api/history", pin_history),
        ]
    )


def _route(method: str, path: str, handler: Handler, status: int = 200) -> Route:
    """Return a route that reads a bounded body, runs the handler on a thread, and answers its errors."""

    async def endpoint(request: Request) -> Response:
        try:
            body = await body_of(request, MAX_BODY_BYTES, BODY_SECONDS)
            result = await run_in_threadpool(handler, request, body)
        except Refusal as refusal:
            return _refused(refusal)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            return _refused(Refusal(400, f"the request is malformed: {error}"))
        except sqlite3.Error as error:
            return _refused(Refusal(503, f"the witness cannot use its database: {error}"))
        if isinstance(result, str):
            return Response(result, status, media_type="text/plain")
        return JSONResponse(result, status)

    return Route(path, endpoint, methods=[method])


def _refused(refusal: Refusal) -> Response:
    return refused(refusal, f"{refusal.message}\n".encode(errors="replace"), refusal.media_type)
