"""The support agent, its shipping sub-agent and their tools. Nothing here knows about the ledger.

Run this file once to create the service's own tables.
"""

import asyncio
import json
import os
import sys
from contextlib import contextmanager

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.config import get_config
from model import KeywordModel
from psycopg_pool import AsyncConnectionPool

MODEL = os.environ.get("MODEL") or KeywordModel()

pool = AsyncConnectionPool(
    os.environ["DATABASE_URL"], min_size=1, max_size=8, open=False, kwargs={"autocommit": True}
)


@contextmanager
def logged(name, order):
    """Write the service's own log of what ran, and yield the tenant."""
    request = get_config()["configurable"]

    def log(event):
        line = {
            "event": event,
            "tool": name,
            "order": order,
            "tenant": request["tenant"],
            "ticket": request["ticket"],
        }
        sys.stdout.write(json.dumps(line) + "\n")
        sys.stdout.flush()

    log("started")
    try:
        yield request["tenant"]
    except BaseException as error:
        log("cancelled" if isinstance(error, asyncio.CancelledError) else "error")
        raise
    log("ok")


async def one_value(statement, tenant, order):
    async with pool.connection() as connection:
        cursor = await connection.execute(statement, [tenant, order])
        row = await cursor.fetchone()
    if row is None:
        raise ToolException(f"There is no order {order}.")
    return row[0]


@tool
async def look_up_order(order: int) -> int:
    """Return the price of an order, in cents."""
    with logged("look_up_order", order) as tenant:
        return await one_value("SELECT cents FROM orders WHERE tenant = %s AND id = %s", tenant, order)


@tool
async def refund(order: int) -> int:
    """Pay an order back, and return the cents that were paid."""
    with logged("refund", order) as tenant:
        statement = "UPDATE orders SET refunded = true WHERE tenant = %s AND id = %s RETURNING cents"
        return await one_value(statement, tenant, order)


@tool
async def track_parcel(order: int) -> str:
    """Return where an order's parcel is."""
    with logged("track_parcel", order) as tenant:
        statement = "SELECT place FROM orders WHERE tenant = %s AND id = %s FOR SHARE"
        return await one_value(statement, tenant, order)


@tool
async def ask_shipping(order: int) -> str:
    """Ask the shipping agent about an order."""
    with logged("ask_shipping", order):
        state = await shipping_agent.ainvoke({"messages": [("user", f"Track order {order}.")]})
        return state["messages"][-1].text


# The model is told of a missing order, and the request goes on.
look_up_order.handle_tool_error = refund.handle_tool_error = track_parcel.handle_tool_error = True

shipping_agent = create_agent(MODEL, [track_parcel], name="shipping")


def support_agent():
    """Conversations are kept in the database, so any worker can go on with one."""
    return create_agent(
        MODEL,
        [look_up_order, ask_shipping, refund],
        name="support",
        middleware=[HumanInTheLoopMiddleware({"refund": True})],
        checkpointer=AsyncPostgresSaver(pool),
    )


TABLES = """
    CREATE TABLE IF NOT EXISTS orders (
        tenant text, id integer, cents integer, place text, refunded boolean DEFAULT false,
        PRIMARY KEY (tenant, id)
    );
    INSERT INTO orders SELECT tenant, id, 100 * id, 'the depot'
    FROM unnest(ARRAY['acme', 'globex']) AS tenant, generate_series(1, 100) AS id ON CONFLICT DO NOTHING
"""

if __name__ == "__main__":
    with PostgresSaver.from_conn_string(os.environ["DATABASE_URL"]) as saver:
        saver.setup()
        saver.conn.execute(TABLES, prepare=False)
