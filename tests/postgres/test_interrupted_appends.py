"""The interrupts of `hosts/test_interrupts.py`, for a call that is recorded in a database."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import calls, verdict
from interrupting import interrupt_everywhere

from arcaeon_instrument import Recorder, record_tool

pytestmark = pytest.mark.extended


def test_an_interrupt_reaches_the_caller_and_doubles_no_row(url):
    ran = []
    with Recorder("billing") as recorder, ThreadPoolExecutor(1) as pool:
        refund = record_tool(lambda number: ran.append(number), recorder=recorder, name="refund")
        refund("first")
        places = interrupt_everywhere(refund, lambda n: pool.submit(refund, f"other {n}").result(60))
    assert len(places) > 100
    recorded = calls(url)
    numbers = [call["arguments"]["number"] for call in recorded]
    assert len(numbers) == len(set(numbers))
    assert {call["arguments"]["number"] for call in recorded if call["status"] == "ok"} == set(ran)
    assert verdict(url)
