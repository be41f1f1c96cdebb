"""A stand-in for a chat model, so that the service runs with no key and no network."""

import re
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult

# The first word of a request chooses the tools, and its first number is the order.
PLANS = {
    "refund": ["look_up_order", "refund"],
    "where": ["look_up_order", "ask_shipping"],
    "track": ["track_parcel"],
}


class KeywordModel(BaseChatModel):
    @property
    def _llm_type(self):
        return "keywords"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *_, **__):
        start = max(at for at, message in enumerate(messages) if isinstance(message, HumanMessage))
        request = re.match(r"(\w+)\D+(\d+)", messages[start].text.lower())
        plan = PLANS.get(request[1], []) if request else []
        turn = sum(isinstance(message, AIMessage) for message in messages[start:])
        last = messages[-1]
        if not plan:
            reply = AIMessage('Say "Where is order 7?" or "Refund order 7."')
        elif turn == len(plan) or getattr(last, "status", None) == "error":
            reply = AIMessage(last.text)
        else:
            call = {"name": plan[turn], "args": {"order": int(request[2])}, "id": uuid4().hex}
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])
