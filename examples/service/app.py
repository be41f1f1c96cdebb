"""A support service for several tenants. Every tool call goes into the ledger of its tenant."""

import json
import os
from contextlib import asynccontextmanager
from typing import Annotated

from agent import pool, support_agent
from fastapi import Body, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse
from langgraph.types import Command
from starlette.datastructures import Headers

from arcaeon_instrument import ContextMiddleware, RecordingError, context, instrument

TENANTS = ("acme", "globex")

# A call that lacks its customer or its tenant is refused, so none can end up in the wrong place.
recorder = instrument("support", agent_version=os.environ.get("RELEASE"), require=["subject", "namespace"])


def values_of(scope):
    """Say whose request this is. These headers must come from a gateway that has checked the login."""
    headers = Headers(scope=scope)
    tenant = headers.get("x-tenant")
    return {"namespace": tenant if tenant in TENANTS else None, "subject": headers.get("x-customer")}


@asynccontextmanager
async def lifespan(app):
    async with pool:
        app.state.agent = support_agent()
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(ContextMiddleware, resolve=values_of)

FromHeader = Annotated[str, Header()]


def config_for(tenant, ticket):
    if tenant not in TENANTS:
        raise HTTPException(403, "unknown tenant")
    return {"configurable": {"thread_id": f"{tenant}/{ticket}", "tenant": tenant, "ticket": ticket}}


def answer_in(state):
    if state.get("__interrupt__"):
        return {"status": "waiting for approval"}
    return {"status": "done", "answer": state["messages"][-1].text}


@app.get("/ready")
def ready():
    """This is a plain function, so FastAPI runs it in a thread, where it may wait for the database."""
    try:
        recorder.check()
    except RecordingError:
        raise HTTPException(503, "calls cannot be recorded") from None
    return {"worker": os.getpid()}


@app.post("/tickets/{ticket}")
async def ask(ticket: str, text: Annotated[str, Body(embed=True)], x_tenant: FromHeader):
    state = await app.state.agent.ainvoke({"messages": [("user", text)]}, config_for(x_tenant, ticket))
    return answer_in(state)


@app.post("/tickets/{ticket}/stream")
async def stream(ticket: str, text: Annotated[str, Body(embed=True)], x_tenant: FromHeader):
    config = config_for(x_tenant, ticket)

    async def events():
        async for update in app.state.agent.astream({"messages": [("user", text)]}, config):
            yield f"data: {json.dumps(list(update))}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@app.post("/tickets/{ticket}/decision")
async def decide(
    ticket: str, approved: Annotated[bool, Body(embed=True)], x_tenant: FromHeader, x_employee: FromHeader
):
    """An employee answers, perhaps days later and on another worker. The calls keep their customer."""
    resume = Command(resume={"decisions": [{"type": "approve" if approved else "reject"}]})
    with context(approver=x_employee):
        return answer_in(await app.state.agent.ainvoke(resume, config_for(x_tenant, ticket)))
