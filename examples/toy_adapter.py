"""A complete adapter for the framework in `toy_framework.py`: `Agent(..., hooks=LedgerHooks(recorder))`."""

from contextlib import contextmanager

from toy_framework import Hooks, Session, Stopped

from arcaeon_instrument import declare_framework

declare_framework("toy", injected=[Session], cancellations=[Stopped])


class LedgerHooks(Hooks):
    def __init__(self, recorder):
        self.recorder = recorder
        self.running = {}
        self.approved = {}

    def describe(self, request, resumes=None):
        tool = {"function": request.function, "schema": request.schema, "tool_exists": bool(request.function)}
        ids = {"tool_call_id": request.id, "pause_key": f"toy/{request.id}", "resumes": resumes}
        return self.recorder.call(request.name, request.arguments, via="toy", **tool, **ids)

    @contextmanager
    def around_run(self, agent, decided):
        paused = self.recorder.find_pause(f"toy/{decided[0]}") if decided else None
        self.is_waiting = False
        with self.recorder.start_run(agent.name, via="toy", resumes=paused) as run:
            yield
            if self.is_waiting:
                run.end("paused")

    def before_tool(self, request):
        try:
            call = self.describe(request, self.approved.pop(request.id, None))
            self.running[request.id] = call.start(inline=True)
        except Exception as error:  # The framework would ignore an exception, and run the tool.
            return str(error)

    def after_tool(self, request, result, error):
        call = self.running.pop(request.id)
        if error is None:
            call.succeed(result)
        else:
            call.fail(error)

    def on_unknown_tool(self, request):
        self.describe(request).skip("unknown_tool")

    def on_approval_needed(self, request):
        self.describe(request).pause()
        self.is_waiting = True

    def on_decision(self, request, approved):
        paused = self.recorder.find_pause(f"toy/{request.id}")
        self.recorder.decide(paused, "approved" if approved else "rejected")
        if approved:
            self.approved[request.id] = paused
        else:
            self.describe(request, paused).skip("rejected")
