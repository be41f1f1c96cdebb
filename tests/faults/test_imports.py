"""While one thread imports a module, others see it half made, and a forked child waits for it for ever."""

import pytest
from helpers import run_python, verdict, web_server

_PROGRAM = """
    import asyncio, os, queue, signal, sys, threading
    from arcaeon_instrument import Recorder, WitnessExporter, bind_artefact, record_tool

    store, namespace, witness, url = sys.argv[1:]
    recorder = Recorder(namespace, store=store)
    exporter = WitnessExporter(recorder, witness) if witness else None

    @record_tool(recorder=recorder)
    def look(text: str):
        return bind_artefact(url) if url else text

    @record_tool(recorder=recorder)
    async def wait(seconds: int): ...

    def work():
        look("id,password\\n1,hunter22\\n")
        asyncio.run(wait(1))
        recorder.flush()
        if exporter:
            exporter.force_flush()

    parent, asks, children = os.getpid(), queue.Queue(), []
    is_free = threading.Event()

    def pause_in_each_import(event, arguments):
        is_a_module = event == "exec" and arguments[0].co_filename.endswith(".py")
        if is_a_module and os.getpid() == parent and is_free.is_set() and len(children) < 8:
            is_free.clear()
            asks.put(True)
            is_free.wait(0.2)

    is_free.set()
    sys.addaudithook(pause_in_each_import)
    def work_and_say_so():
        work()
        asks.put(False)

    threading.Thread(target=work_and_say_so).start()
    while asks.get():
        if not (child := os.fork()):
            signal.alarm(30)
            work()
            os._exit(0)
        children.append(child)
        is_free.set()
    is_free.clear()
    print(*{os.waitpid(child, 0)[1] for child in children})
"""


def a_page(request):
    request.send_response(200)
    request.end_headers()


@pytest.mark.parametrize("uses", ["nothing else", "a witness", "a URL"])
def test_a_fork_during_the_first_call_can_record(store, witness, namespace, uses):
    with web_server(a_page) as url:
        others = (witness.url if uses == "a witness" else "", url if uses == "a URL" else "")
        assert run_python(_PROGRAM, store, namespace, *others) == "0\n"
    assert verdict(store)


def test_a_call_while_a_host_library_is_half_imported(store):
    code = """
        import sys, types
        from arcaeon_instrument import Recorder, record_tool
        from arcaeon_instrument._internal.recording.background import in_asyncio

        for name in ("multiprocessing.util", "asyncio", "langchain_core.tools.base"):
            sys.modules[name] = types.ModuleType(name)
        with Recorder("billing", store=sys.argv[1]) as recorder:
            print(record_tool(lambda n: n, recorder=recorder)(7), in_asyncio())
    """
    assert run_python(code, store) == "7 False\n"
    assert verdict(store, require={"complete"})


def test_first_calls_in_several_threads_leave_the_warning_filters_alone(store):
    code = """
        import sys, warnings, pydantic
        from concurrent.futures import ThreadPoolExecutor
        from arcaeon_instrument import Recorder, record_tool

        class Order(pydantic.BaseModel):
            note: object = object()  # pydantic warns that its schema cannot show this

        def place(order: Order): ...

        recorder = Recorder("billing", store=sys.argv[1])
        tools = [record_tool(place, recorder=recorder) for _ in range(50)]
        sys.setswitchinterval(1e-5)
        with warnings.catch_warnings(record=True) as shown, ThreadPoolExecutor(8) as pool:
            before = warnings.filters[:]
            list(pool.map(lambda tool: tool(None), tools))
            print(warnings.filters == before, shown)
    """
    assert run_python(code, store) == "True []\n"
