"""A root invocation as a run, and what its models used."""

from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config

from arcaeon_instrument.adapters.langchain.chains import Chain, chains
from arcaeon_instrument.recording.events import outcome_of
from arcaeon_instrument.recording.execution import enclosing
from arcaeon_instrument.recording.prices import Price
from arcaeon_instrument.recording.runs import OwnRun, Run, amount, host_runs, innermost_run
from arcaeon_instrument.recording.scope import METADATA_KEYS, scope_in


def _running_here() -> Run | None:
    """LangChain's own context says which chain this code is in, also between the steps of a stream."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    chain = chains.get(getattr(callbacks, "parent_run_id", None))
    return chain.run if chain else None


host_runs.append(_running_here)


def join_or_open(chain: Chain, name: str, *, may_open: bool) -> None:
    execution = enclosing()
    chain.run = innermost_run(chain.run, execution.run if execution else None)
    if chain.run is None and may_open:
        namespace = scope_in(chain.metadata, METADATA_KEYS).over(chain.ambient).namespace
        agent = chain.metadata.get("lc_agent_name") or name
        chain.run = chain.own_run = chain.recorders[0].open_run(str(agent), "langchain", namespace)


def model_starts(chain: Chain) -> None:
    join_or_open(chain, "model", may_open=False)
    if chain.run:
        chain.run.models_at_work.add(chain)


def close(chain: Chain, output: Any, error: BaseException | None) -> None:
    outcome = outcome_of(error) if error else None
    if outcome and outcome.status == "paused" and isinstance(chain.run, OwnRun):
        chain.run.paused = True  # a graph swallows its node's interrupt, and returns
    if run := chain.own_run:
        loop = chain.frame.f_locals.get("loop") if chain.frame else None
        if outcome is None:
            waits = run.paused or str(getattr(loop, "status", "")).startswith("interrupt")
            run.output_bytes = _size_of_answer(output)
            run.end("paused" if waits else "ok")
        else:
            run.end(outcome.status, error_type=type(error).__name__)


def count_usage(chain: Chain, reply: LLMResult | None) -> None:
    """A model call that failed may have been charged for, so its cost is unknown."""
    if chain.run:
        chain.run.models_at_work.discard(chain)
        recorder = chain.recorders[0]
        for tokens, cost in _usage(reply, chain.metadata, recorder.prices) if reply else [(None, None)]:
            chain.run.count_usage(recorder.channels[0], tokens, cost)


def _usage(
    reply: LLMResult, metadata: Mapping[str, Any], prices: dict[str, Price]
) -> Iterator[tuple[int | None, float | None]]:
    for choices in reply.generations:
        message = getattr(choices[0], "message", None) if choices else None  # each choice repeats the total
        about = {**(reply.llm_output or {}), **getattr(message, "response_metadata", {})}
        reported = next(
            (each for key in ("token_usage", "usage") if isinstance(each := about.get(key), dict)), {}
        )
        usage: Mapping[str, Any] = (message.usage_metadata if isinstance(message, AIMessage) else None) or {}
        tokens = usage.get("total_tokens", reported.get("total_tokens"))
        costs = (amount(each) for each in (usage.get("total_cost"), reported.get("cost"), about.get("cost")))
        cost = next((each for each in costs if each is not None), None)
        names = (about.get("model_name"), about.get("model"), metadata.get("ls_model_name"))
        if (
            cost is None
            and usage
            and (price := next((prices[n] for n in map(str, names) if n in prices), None))
        ):
            cost = amount(price.of(usage))
        yield tokens if type(tokens) is int else None, cost


def _size_of_answer(output: Any) -> int | None:
    if isinstance(output, dict) and isinstance(messages := output.get("messages"), list) and messages:
        output = messages[-1]
    text = output.text if isinstance(output, AIMessage) else output
    return len(text.encode("utf-8", "replace")) if isinstance(text, str) else None
