"""Adding a handler to every LangChain run in the process."""

from typing import Any, cast

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook


class _Everywhere:
    """Stands in for the context variable that LangChain expects: a real one misses existing threads."""

    handler: BaseCallbackHandler | None = None

    def get(self) -> BaseCallbackHandler | None:
        return self.handler


everywhere = _Everywhere()
register_configure_hook(cast(Any, everywhere), inheritable=True)
