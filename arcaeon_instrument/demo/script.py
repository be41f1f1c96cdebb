"""A chat model that follows a script, so that an agent runs with no key and no network."""

from collections.abc import Sequence
from typing import Any, Self
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class ScriptedModel(BaseChatModel):
    replies: list[AIMessage]

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        turn = sum(isinstance(message, AIMessage) for message in messages)
        reply = self.replies[turn].model_copy(
            update={"response_metadata": {"model_name": "scripted"}}, deep=True
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])


def asks(*calls: tuple[str, dict[str, Any]]) -> AIMessage:
    """Return a reply that asks for all these calls at once."""
    requests = [
        {"name": name, "args": arguments, "id": f"call_{uuid4().hex[:8]}"} for name, arguments in calls
    ]
    return AIMessage("", tool_calls=requests)
