"""A million calls over 10,000 namespaces, at full size."""

import json

from helpers import reports, start_python

AGENT = """
    import gc, json, os, resource, sys, threading
    from arcaeon_instrument import Recorder, context, record_tool

    namespaces, rounds, calls_a_visit = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with Recorder("billing", durability="os") as recorder:
        tool = record_tool(lambda n: n, recorder=recorder, name="count")
        for _ in range(rounds):
            files = threads = 0
            for tenant in range(namespaces):
                with context(namespace=f"tenant-{tenant}", subject=f"customer-{tenant}"):
                    for number in range(calls_a_visit):
                        tool(number)
                files = max(files, len(os.listdir("/proc/self/fd")))
                threads = max(threads, threading.active_count())
            recorder.flush()
            gc.collect()
            kib = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 10
            print(json.dumps(dict(files=files, threads=threads, blocks=sys.getallocatedblocks(), kib=kib)))
"""


def test_memory_files_and_threads_do_not_grow_with_the_calls(store, scale):
    namespaces, rounds, calls_a_visit = scale((55, 4, 10), (10_000, 4, 25))
    agent = start_python(AGENT, namespaces, rounds, calls_a_visit)
    out, err = agent.communicate(timeout=scale(120, 3600))
    assert (agent.returncode, err) == (0, "")
    _, warm, *_, last = measured = [json.loads(line) for line in out.splitlines()]
    assert max(each["files"] for each in measured) < 220 and max(each["threads"] for each in measured) <= 4
    calls_since = namespaces * (rounds - 2) * calls_a_visit
    # A leak would take at least one block of memory for each call.
    assert last["blocks"] - warm["blocks"] < 500 + calls_since // 50
    assert last["kib"] - warm["kib"] < 8 << 10
    found = [(report.verdict.ok, report.findings.calls) for report in reports(store, strict=True)]
    assert found == [(True, rounds * calls_a_visit)] * namespaces
