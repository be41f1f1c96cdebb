"""A store with two customers and some of everything, over two days, of which the first is sealed."""

import time
from contextlib import suppress

from helpers import cli

from arcaeon_instrument import DeniedError, Recorder, context, record_tool

HOSTILE = "</script><img src=x onerror=alert(1)>{{script}}\u202e"


def fill(store, monkeypatch):
    (policy := store.parent / "policy.toml").write_text(
        'version = "1"\n[[allow]]\nprincipals = "*"\ntools = "pay"'
    )
    real = time.time_ns
    for days_ago in (1, 0):
        with monkeypatch.context() as patch, Recorder("billing", store=store, policy=policy) as recorder:
            patch.setattr(time, "time_ns", lambda ago=days_ago: real() - ago * 86_400 * 10**9)
            pay = record_tool(lambda note: "paid", recorder=recorder, name="pay")
            with recorder.run("shop"):
                for subject, note in (
                    ("x", "first"),
                    ("other-customer", "private"),
                    ("x", HOSTILE),
                ):
                    with context(subject=subject):
                        pay(note)
            pay("none")
            with context(subject="x"), suppress(DeniedError):
                record_tool(lambda: 1, recorder=recorder, name="wipe")()
        if days_ago:
            assert cli("seal").returncode == 0
    (store.parent / "keys").write_text(cli("key").stdout)
